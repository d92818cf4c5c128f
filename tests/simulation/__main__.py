"""The long run: python -m tests.simulation [--calls 1000000] [--kills 200] [--first-seed 0]"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

from tests.simulation.kills import kill_and_check
from tests.simulation.run import simulate

_CALLS_PER_SEED = 4000
_GPUS = {1: "cuda", 5: "portable", 7: "cuda"}  # by the seed's last digit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=1_000_000)
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--first-seed", type=int, default=0)
options = parser.parse_args()
logging.disable(logging.WARNING)  # each fault is one
counts, seed = Counter(), options.first_seed
with tempfile.TemporaryDirectory(dir=".") as home:
    counts += kill_and_check(Path(home), options.kills, seed)
while counts["calls"] < options.calls:
    print(f"seed {seed}, after {counts['calls']:,} calls", flush=True)
    counts += simulate(seed, min(_CALLS_PER_SEED, options.calls - counts["calls"]), gpu=_GPUS.get(seed % 10))
    seed += 1
print("No promise was broken.", *(f"{count:>12,}  {name}" for name, count in counts.most_common()), sep="\n")

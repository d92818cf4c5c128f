"""What compression costs in time, and that a cap keeps memory flat.

python tools/compression_costs.py [--device cuda] [--model FOLDER] [--new-tokens 4000]
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

import ucm
from ucm.cli.options import DEFAULT_MODEL
from ucm.compression import Compress
from ucm.connectors import models
from ucm.connectors.hf import Runner

_TIMED = ("none", "expected-attention", "expected-attention,quantize=int8")
_CAPPED = "expected-attention,max_tokens=1024"
_STEPS = 16


def time_one(runner: Runner, name: str, tokens: list[int], salt: str) -> tuple[float, float]:
    """Seconds to the first token, and for a later one."""
    own, arrivals = runner.with_options(compress=Compress.parse(name)), []
    result = own.generate(tokens, _STEPS, salt=salt + name, on_token=lambda _: arrivals.append(time.perf_counter()))
    return result.ttft_s, statistics.median(later - first for first, later in itertools.pairwise(arrivals))


def time_prefills(runner: Runner, tokens: list[int], rounds: int) -> None:
    seconds = torch.tensor([[time_one(runner, name, tokens, str(n)) for name in _TIMED] for n in range(rounds)])
    for name, ratios in zip(_TIMED[1:], (seconds[:, 1:] / seconds[:, :1]).unbind(1), strict=True):
        (prefill, step), spread = ratios.median(0).values, f"{ratios[:, 0].min():.2f} to {ratios[:, 0].max():.2f}"
        print(f"{name}: prefill takes {prefill:.2f} times as long as exact ({spread}), and a step {step:.2f}")


def watch_memory(runner: Runner, model: torch.nn.Module, tokens: list[int], new_tokens: int) -> None:
    cache, held, resident = runner.with_options(compress=Compress.parse(_CAPPED)).cache(tokens), [], []
    last = torch.tensor([tokens[-1:]], device=model.device)
    with torch.inference_mode():
        for _ in range(new_tokens):
            last = model(last, cache=cache).logits[:, -1].softmax(-1).multinomial(1)
            held.append(cache.kv_bytes / 2**20)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    for name, sizes in (("KV", held), ("resident", resident)):
        peaks = [f"{max(sizes[start : start + 1000]):.1f}" for start in range(0, new_tokens, 1000)]
        print(f"{_CAPPED}: the most {name} MiB in each 1,000 tokens:", *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context-tokens", type=int, default=1100)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--new-tokens", type=int, default=4000)
    options = parser.parse_args()
    model = models.load_model(options.model, options.device, "float32")
    tokens = models.load_tokenizer(options.model).encode(topics["types"])[: options.context_tokens]
    with ucm.open(host_size="512MiB") as store:
        runner = Runner(model, store)
        if options.rounds:
            time_prefills(runner, tokens, options.rounds)
        if options.new_tokens:
            watch_memory(runner, model, tokens, options.new_tokens)


if __name__ == "__main__":
    main()

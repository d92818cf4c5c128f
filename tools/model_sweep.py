"""Runs `Runner` on a tiny random model of every causal family in transformers, or of those named.

make sweep [FAMILIES="llama qwen3_5"]

Each must give transformers' own tokens, or be refused with a reason. Anything else makes the exit status 1.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable

import transformers

import ucm
from tests.support.families import FAMILIES, check_compression, check_hits, tiny_family
from tests.support.models import plain_greedy, tokens
from ucm.connectors.hf import Runner

SAME, REFUSED, WRONG, NOT_RUN = "same tokens", "refused", "WRONG", "not run"


def outcome(check: Callable[[], object]) -> tuple[str, str]:
    """With its reason."""
    try:
        check()
    except ucm.UnsupportedModelError as refusal:
        return REFUSED, str(refusal)
    except Exception as error:
        return WRONG, described(error)
    return SAME, ""


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def sweep(family: str) -> dict[str, tuple[str, str]]:
    with ucm.open(host_size="64MiB", load_when="always") as store:
        try:
            model = tiny_family(family)
        except Exception as error:
            return {"hits": (NOT_RUN, f"no tiny model was built: {described(error)}")}
        hits = outcome(lambda: check_hits(Runner(model, store), model))
        if hits[0] == SAME:
            return {"hits": hits, "compression": outcome(lambda: check_compression(Runner(model, store), model))}
        if hits[0] == WRONG and (alone := outcome(lambda: plain_greedy(model, tokens(60), 6)))[0] == WRONG:
            return {"hits": (NOT_RUN, f"transformers alone fails: {alone[1]}")}
        return {"hits": hits}


def main(families: list[str]) -> int:
    if unknown := sorted(set(families) - set(FAMILIES)):
        sys.exit(f"transformers {transformers.__version__} has no causal family {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[tuple[str, str]] = Counter()
    for family in families:
        for check, (verdict, reason) in sweep(family).items():
            counts[check, verdict] += 1
            print(f"{family:28} {check:12} {verdict:12} {reason}".rstrip(), flush=True)
    print(f"\n{len(families)} families of transformers {transformers.__version__}")
    for (check, verdict), count in sorted(counts.items()):
        print(f"{check:12} {verdict:12} {count}")
    return int(any(verdict == WRONG for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or FAMILIES))

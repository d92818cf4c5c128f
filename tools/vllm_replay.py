"""Two cases of `make bench-vllm`: the chats of vllm_chats.py on each contender that runs on a CPU, and no reuse.

It ends with status 1 if a figure misses its aim.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from gpu_check_models import SMOL_8_LAYERS, TINY
from vllm_chats import Chats, Figures, Replay, misses_in_chats, misses_without_reuse
from vllm_contenders import CONTENDERS, transfer_config, why_not_run
from vllm_engine import Engine, cpu_arguments, token_bytes

from ucm.cli.options import scratch_folder

_CASES = ["replay", "replay-no-reuse"]
_FULL = SMOL_8_LAYERS, Chats(12, 6, 480, 160, 16, 2, 64)
_TINY = TINY, Chats(8, 2, 256, 60, 4, 2, 8)
_TIER_TIMES_THE_CHATS = 2  # with room for the warm-up, and for a tier that evicts before it is full


def start(
    name: str, model: dict[str, Any], chats: Chats, scratch: Path, running: contextlib.ExitStack
) -> Engine | None:
    tier_bytes = _TIER_TIMES_THE_CHATS * chats.chats * chats.tokens * token_bytes(model)
    if why := why_not_run(name, tier_bytes, is_on_cpu=True):
        print(f"{name} is left out: {why}", flush=True)
        return None
    transfer = running.enter_context(transfer_config(name, tier_bytes, is_on_cpu=True))
    arguments = cpu_arguments() | {"max_model_len": chats.tokens, "kv_transfer_config": transfer}
    engine = running.enter_context(contextlib.closing(Engine(model, scratch, chats.cache_tokens, **arguments)))
    # A first pass, save and load each cost more than later ones.
    prompt = list(range(chats.opening_tokens + chats.question_tokens))
    engine.ask_in_turn([prompt])
    engine.reset()
    engine.ask_in_turn([prompt])
    return engine


def compare(engines: dict[str, Engine], chats: Chats, vocabulary: int, seed: int) -> dict[str, Figures]:
    """The engines alternate turn by turn, so that they meet the same machine."""
    replays = {name: Replay(engine, chats, vocabulary, seed) for name, engine in engines.items()}
    for turn in range(chats.turns):
        for replay in list(replays.values())[:: -1 if turn % 2 else 1]:
            replay.take_turn()
    return {name: replay.figures() for name, replay in replays.items()}


def show(case: str, chats: Chats, figures: dict[str, Figures], misses: list[str]) -> None:
    print(f"\n{case}: {chats.chats * chats.turns} requests, {chats.concurrency} at a time")
    print(f"{'':32}" + "".join(f"{name:>12}" for name in figures))
    for row in zip(*(each.named() for each in figures.values()), strict=True):
        name, unit, _ = row[0]
        print(f"{f'{name}, {unit}':32}" + "".join(f"{value:>12.5g}" for _, _, value in row))
    print(*misses or ["The aims are met."], sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=_CASES)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    model, chats = _TINY if options.tiny else _FULL
    all_misses = []
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        os.environ["XDG_RUNTIME_DIR"] = str(scratch)  # so that the engine joins no daemon that serves users
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")
        names = CONTENDERS if "replay" in options.cases else ("plain", "ucm")
        engines = {name: engine for name in names if (engine := start(name, model, chats, scratch, running))}
        for seed, case in enumerate(options.cases):
            if case == "replay":
                figures = compare(engines, own := chats, model["vocab_size"], seed)
                misses = misses_in_chats(figures)
            else:
                pair = {name: engines[name] for name in ("plain", "ucm")}
                figures = compare(pair, own := chats.without_reuse(), model["vocab_size"], seed)
                misses = misses_without_reuse(figures)
            show(case, own, figures, misses)
            all_misses += misses
    return int(bool(all_misses))


if __name__ == "__main__":
    sys.exit(main())

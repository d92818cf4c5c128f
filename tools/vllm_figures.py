"""Measures the connector on a CPU. Run it as `make bench-vllm`; docs/measurements/vllm.md describes the cases.

Those in this file use `vllm serve`, beside the same server without the connector.
It ends with status 1 if a figure misses its aim.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from multi_turn import Server, Traffic, compare, print_reports

from tests.engines.servers import ENVIRONMENT, SMOL, EngineServer
from ucm.cli.options import scratch_folder

_BOTH_TIERS = {"host_size": "1GiB", "disk_size": "4GiB"}
_SMALL_POOL = {"num_gpu_blocks_override": 64, "max_model_len": 1024}  # 2,048 tokens


class Case(NamedTuple):
    traffic: Traffic
    figure: str
    least_gain: float


class Setup(NamedTuple):
    sizes: dict[str, str]
    arguments: dict[str, Any]
    cases: dict[str, Case]


# Traffic is conversations, turns, words of the document and of a question, tokens of an answer, concurrency, rounds.
_SETUPS = [
    Setup(
        {"disk_size": "4GiB"},
        {"enable_prefix_caching": False, "max_model_len": 2304},
        {"disk-hit": Case(Traffic(1, 2, 2000, 4, 2, 1, 5), "later_turn_ttft_ms", 8)},
    ),
    Setup(
        _BOTH_TIERS,
        _SMALL_POOL,
        {
            "no-reuse": Case(Traffic(2, 1, 400, 8, 16, 2, 20), "requests_per_s", 0.97),
            "fits": Case(Traffic(2, 3, 400, 8, 8, 2, 6), "requests_per_s", 0.97),
            "exceeds": Case(Traffic(8, 3, 400, 8, 8, 2, 1), "requests_per_s", 1),
        },
    ),
]
# Each sets vLLM up in its own way, and so has a process of its own.
_PROGRAMS = {
    "vllm_replay.py": ["replay", "replay-no-reuse"],
    "vllm_step.py": ["scheduler-step"],
    "vllm_documents.py": ["reuse", "compress"],
}


def measure(setup: Setup, names: list[str], folder: Path) -> bool:
    from tests.engines.vllm.engine import serve_command  # it imports vLLM, which takes long

    is_met = True
    with contextlib.ExitStack() as running:
        urls = {}
        for side, options in (("off", None), ("on", setup.sizes | {"disk_path": str(folder / "store")})):
            command = serve_command(SMOL, options, **setup.arguments)
            urls[side] = running.enter_context(EngineServer(folder, command)).url
        for name in names:
            case = setup.cases[name]
            reports = compare(
                {side: Server(url, None, {"ignore_eos": True}) for side, url in urls.items()}, case.traffic
            )
            off, on = (report[case.figure] for report in reports.values())
            gain = off["p50"] / on["p50"] if isinstance(off, dict) else on / off
            print(f"\n{name}: {case.figure} is {gain:.3f} times as good with UCM; the aim is {case.least_gain}")
            print_reports(reports)
            is_met &= gain >= case.least_gain
    return is_met


def main(wanted: list[str]) -> int:
    os.environ.update(ENVIRONMENT)
    known = [name for setup in _SETUPS for name in setup.cases]
    known += [name for names in _PROGRAMS.values() for name in names]
    if set(wanted) - set(known):
        sys.exit(f"the cases are {', '.join(known)}")
    is_met = True
    for setup in _SETUPS:
        if names := [name for name in setup.cases if name in (wanted or known)]:
            with scratch_folder() as folder:
                is_met &= measure(setup, names, folder)
    for program, cases in _PROGRAMS.items():
        if names := [name for name in cases if name in (wanted or known)]:
            arguments = names if len(cases) > 1 else []
            is_met &= not subprocess.run([sys.executable, Path(__file__).with_name(program), *arguments]).returncode
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

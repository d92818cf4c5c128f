"""Checks UCM on a GPU: the tests, `ucm bench`, and vLLM beside its own offloading and LMCache.

It needs no network and no model. The exit status is 0 if every step passed, 1 if one failed, ran out of time or missed
a target, and 3 if none did but one could not run. docs/gpu.md says what to install.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from vllm_chats import CHATS, NO_REUSE, Figures, misses_in_chats, misses_without_reuse

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / "tools"

PASSED, FAILED, TIMED_OUT, MISSED, NOT_RUN = "passed", "FAILED", "TIMED OUT", "MISSED", "NOT RUN"

_EXIT_FAILED, _EXIT_INCOMPLETE = 1, 3
_GRACE_S = 2  # between a step's interrupt and its kill, so that it can stop its daemons
_RESERVE_S = 15  # for the last kill, the clean-up and the summary
_KERNEL_TESTS = [
    "tests/transfer/test_kernels.py",
    "tests/compression/test_expected_attention.py",
    "tests/sparse/test_summaries.py",
]
_GPU_TEST = re.compile(r"mark\.gpu\b|def test_\w+\([^)]*\bgpu\b")
_NAME_THE_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it may be built at first use, which takes minutes; greedy decoding needs none
}


@dataclass
class Result:
    status: str
    detail: str = ""
    seconds: float = 0
    figures: list[dict[str, Any]] = field(default_factory=list)


class Shell:
    """Runs one step's commands, all before one deadline. Their output goes to the step's log."""

    def __init__(self, options: argparse.Namespace, name: str, scratch: Path, deadline: float) -> None:
        self.options = options
        self.scratch = scratch
        self._log = options.out / f"{name}.log"
        self._log.write_text("")
        self._deadline = deadline

    def run(self, *arguments: object, python: Path | str = sys.executable) -> int:
        with self._log.open("a") as log:
            return self._run([str(python), *map(str, arguments)], log, log)

    def read(self, *arguments: object) -> tuple[int, str]:
        """Also what it printed. That goes through a file, since a stray child could keep a pipe open."""
        with self._log.open("a") as log, tempfile.TemporaryFile("w+", dir=self.scratch) as output:
            status = self._run([sys.executable, *map(str, arguments)], output, log)
            output.seek(0)
            log.write(printed := output.read())
        return status, printed

    def keep_daemon_logs(self) -> None:
        with self._log.open("a") as log:
            for path in self.scratch.rglob("*.sock.log"):
                print(f"+ {path.name}", path.read_text(errors="replace"), sep="\n", file=log)

    def failure(self, status: int) -> Result:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.search(r"(Error|Exception): ", line)]
        cause = errors[:1] or lines[-1:]
        return Result(FAILED, f"exit status {status}: {''.join(cause)[-200:]}")

    def _run(self, command: list[str], output: Any, log: Any) -> int:
        print("+", *command, file=log, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=self._environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            start_new_session=True,
        )
        try:
            return process.wait(max(0, self._deadline - time.monotonic() - 2 * _GRACE_S))
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_GRACE_S)  # one that is stuck in the driver outlasts a kill

    def _environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("UCM_", "TRITON_INTERPRET"))}
        paths = os.pathsep.join(filter(None, [str(TOOLS), kept.get("PYTHONPATH")]))  # for vLLM's workers
        # With sockets of its own, an engine joins no daemon that serves users.
        own = {"XDG_RUNTIME_DIR": str(self.scratch), "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        if self.options.rehearse:
            own["CUDA_VISIBLE_DEVICES"] = ""
        return kept | _OFFLINE | own


def find_gpu(shell: Shell) -> Result:
    status, name = shell.read("-c", _NAME_THE_GPU)
    if status:
        return shell.failure(status)
    if not name.strip():
        return Result(NOT_RUN, "torch finds no CUDA device")
    return Result(PASSED, name.strip())


def doctor(shell: Shell) -> Result:
    status, printed = shell.read("-m", "ucm", "doctor", "--json", *_disk_flags(shell))
    if not printed:
        return shell.failure(status)
    findings = json.loads(printed)["findings"]
    if not shell.options.rehearse:  # the later steps would measure the portable executor
        status |= any(each["subject"] == "GPU" and each["status"] != "ok" for each in findings)
    told = [each for each in findings if each["subject"].startswith("GPU") or each["status"] == "error"]
    return Result(FAILED if status else PASSED, "; ".join(each["detail"] for each in told))


def gpu_tests(shell: Shell) -> Result:
    # The other files would take long to collect, and need packages that these do not.
    paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if _GPU_TEST.search(path.read_text())]
    return run_tests(shell, "-m", "gpu", *(path for path in paths if not path.is_relative_to(ROOT / "tests/engines")))


def kernel_tests(shell: Shell) -> Result:
    return run_tests(shell, *_KERNEL_TESTS)


def run_tests(shell: Shell, *arguments: object) -> Result:
    report = shell.scratch / "junit.xml"
    status = shell.run("-m", "pytest", "-v", f"--junitxml={report}", f"--basetemp={shell.scratch}/t", *arguments)
    if not report.exists():
        return shell.failure(status)
    counts = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    detail = f"{int(counts['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    if status:
        return Result(FAILED, detail)
    return Result(NOT_RUN if skipped else PASSED, detail)


def bench_memory(shell: Shell) -> Result:
    if shell.options.rehearse:
        return _bench(shell, "host", "--size", "16MiB", "--rounds", 1)
    return _bench(shell, "gpu", "host")


def bench_model(shell: Shell) -> Result:
    model = shell.scratch / "model"
    if status := shell.run(TOOLS / "gpu_check_models.py", model, *_rehearsal_flag(shell)):
        return shell.failure(status)
    size, tokens = ("16MiB", 64) if shell.options.rehearse else ("512MiB", 32768)
    sizes = "--size", size, "--context-tokens", tokens, "--rounds", 1
    return _bench(shell, "disk", "model", "sparse-layer", "--model", model, *sizes)


def _bench(shell: Shell, *arguments: object) -> Result:
    device = [] if shell.options.rehearse else ["--device", "cuda", "--dtype", "bfloat16"]
    status, printed = shell.read("-m", "ucm", "bench", *arguments, *device, *_disk_flags(shell), "--json")
    if status:
        return shell.failure(status)
    figures = json.loads(printed)["figures"]
    missed = sum(figure["meets_target"] is False for figure in figures)
    if missed and not shell.options.rehearse:  # its sizes are too small to judge
        return Result(MISSED, f"{missed} of its targets", figures=figures)
    return Result(PASSED, f"{len(figures)} figures", figures=figures)


def vllm(connector: str, shell: Shell) -> Result:
    report = shell.scratch / "report.json"
    arguments = TOOLS / "gpu_check_vllm.py", connector, report, *_rehearsal_flag(shell)
    try:
        status = shell.run(*arguments, python=shell.options.vllm_python)
        result = shell.failure(status) if status else Result(PASSED)
    except subprocess.TimeoutExpired:
        result = Result(TIMED_OUT)
    shell.keep_daemon_logs()
    if result.status != PASSED and not report.exists():
        return result
    told = json.loads(report.read_text())
    if told["why_not_run"]:
        return Result(NOT_RUN, told["why_not_run"])
    if told["faults"]:
        return Result(FAILED, "; ".join(told["faults"]), figures=told["figures"])
    return Result(result.status, result.detail or told["setup"], figures=told["figures"])


def ranking(shell: Shell) -> Result:
    """Of the replays that the earlier steps have finished."""
    steps = json.loads((shell.options.out / "report.json").read_text())["steps"]
    chats, no_reuse = (_replay_figures(steps, title) for title in (CHATS, NO_REUSE))
    if not {"ucm", "plain"} <= chats.keys() & no_reuse.keys():
        return Result(NOT_RUN, "it needs the replays of vllm-ucm and vllm-plain")
    if (misses := misses_in_chats(chats) + misses_without_reuse(no_reuse)) and not shell.options.rehearse:
        return Result(MISSED, "; ".join(misses))
    return Result(PASSED, f"among {', '.join(chats)}")


def _replay_figures(steps: dict[str, Any], title: str) -> dict[str, Figures]:
    found = {}
    for step, result in steps.items():
        values = [each["value"] for each in result["figures"] if each["name"].startswith(f"{title}, ")]
        if step.startswith("vllm-") and len(values) == len(Figures._fields):
            found[step.removeprefix("vllm-")] = Figures(*values)
    return found


def _disk_flags(shell: Shell) -> list[object]:
    return ["--disk-path", shell.options.disk_path] if shell.options.disk_path else []


def _rehearsal_flag(shell: Shell) -> list[str]:
    return ["--rehearse"] if shell.options.rehearse else []


class Step(NamedTuple):
    run: Callable[[Shell], Result]
    share: int  # of the time. With all steps, these are about seconds.


STEPS = {
    "device": Step(find_gpu, 15),
    "doctor": Step(doctor, 20),
    "gpu-tests": Step(gpu_tests, 50),
    "kernel-tests": Step(kernel_tests, 30),
    "bench-memory": Step(bench_memory, 30),
    "vllm-ucm": Step(functools.partial(vllm, "ucm"), 125),  # the first engine compiles the model for all
    "vllm-offloading": Step(functools.partial(vllm, "offloading"), 72),
    "vllm-plain": Step(functools.partial(vllm, "plain"), 72),
    "vllm-lmcache": Step(functools.partial(vllm, "lmcache"), 75),
    "vllm-documents": Step(functools.partial(vllm, "documents"), 55),
    "ranking": Step(ranking, 1),
    "bench-model": Step(bench_model, 35),
}


def run_steps(steps: dict[str, Step], options: argparse.Namespace) -> dict[str, Result]:
    """A step has its share of the time and what the earlier ones left, but never that of a later one."""
    share_s = (options.limit_s - _RESERVE_S) / sum(step.share for step in steps.values())
    results = dict.fromkeys(steps, Result(NOT_RUN, "the check ended before it"))
    deadline = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        for name, step in steps.items():
            deadline += step.share * share_s
            print(f"{name}, for at most {deadline - time.monotonic():.0f} s: ", end="", flush=True)
            results[name] = _run_step(name, step, options, deadline)
            print(results[name].status, flush=True)
            _write_report(results, options)
            if name == "device" and results[name].status != PASSED and not options.rehearse:
                break  # the kernel tests would pass on a CPU
    return results


def _run_step(name: str, step: Step, options: argparse.Namespace, deadline: float) -> Result:
    started_at = time.monotonic()
    # A short path, since it holds sockets. /tmp is often memory, which has no direct I/O.
    with tempfile.TemporaryDirectory(prefix="ucm-", dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        try:
            result = step.run(Shell(options, name, Path(scratch), deadline))
        except subprocess.TimeoutExpired:
            result = Result(TIMED_OUT)
        except Exception as error:  # such as output that cannot be read
            result = Result(FAILED, repr(error))
    result.seconds = round(time.monotonic() - started_at, 1)
    return result


def exit_status(results: dict[str, Result]) -> int:
    statuses = {result.status for result in results.values()}
    if statuses - {PASSED, NOT_RUN}:
        return _EXIT_FAILED
    return _EXIT_INCOMPLETE if NOT_RUN in statuses else 0


def _write_report(results: dict[str, Result], options: argparse.Namespace) -> None:
    steps = {name: asdict(result) for name, result in results.items()}
    report = {"is_rehearsal": options.rehearse, "exit_status": exit_status(results), "steps": steps}
    (options.out / "report.json").write_text(json.dumps(report, indent=2))


def _print_summary(results: dict[str, Result], options: argparse.Namespace) -> None:
    engines = {name: result for name, result in results.items() if name.startswith("vllm-")}
    _print_table([_bench_row(each) for name in results if name not in engines for each in results[name].figures])
    by_figure: dict[str, dict[str, str]] = {}
    for name, result in engines.items():
        for figure in result.figures:
            by_figure.setdefault(figure["name"], {})[name] = f"{figure['value']:.4g} {figure['unit']}"
    if by_figure:
        rows = [[figure, *(values.get(name, "-") for name in engines)] for figure, values in by_figure.items()]
        _print_table([["", *engines], *rows])
    _print_table([[name, each.status, f"{each.seconds:.0f} s", each.detail] for name, each in results.items()])
    if options.rehearse:
        print("\nThis was a rehearsal on a CPU. It says nothing about a GPU.")
    print(f"\nreport.json and each step's log are in {options.out}")


def _bench_row(figure: dict[str, Any]) -> list[str]:
    beside = f"{figure['ratio']:.2f} times {figure['baseline_name']}" if figure["ratio"] else ""
    verdict = {True: "target met", False: "target MISSED", None: ""}[figure["meets_target"]]
    return [figure["name"], f"{figure['value']:.4g} {figure['unit']}", beside, verdict]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"only these, of {', '.join(STEPS)}")
    parser.add_argument("--out", type=_absolute, default=ROOT / "build/gpu-check", help="for report.json and the logs")
    parser.add_argument("--disk-path", type=_absolute, help="a folder on the drive to measure")
    parser.add_argument("--vllm-python", type=_absolute, default=sys.executable, help="if vLLM has its own environment")
    parser.add_argument("--limit-s", type=float, default=540, help="for the whole check; 540 by default")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with tiny models")
    options = parser.parse_args(arguments)
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)!r}")
    if not _RESERVE_S < options.limit_s < float("inf"):
        parser.error(f"--limit-s must be a number above {_RESERVE_S}")
    return options


def _absolute(path: str) -> Path:
    """Links stay, since an environment's Python is one."""
    return Path(path).absolute()


def main(arguments: list[str]) -> int:
    options = parse_options(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    wanted = ["device", *(options.steps or STEPS)]
    results = run_steps({name: step for name, step in STEPS.items() if name in wanted}, options)
    _write_report(results, options)
    _print_summary(results, options)
    return exit_status(results)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the running step is ended too
    sys.exit(main(sys.argv[1:]))

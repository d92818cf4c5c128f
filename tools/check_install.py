"""Installs UCM as a user would, outside the checkout, and runs tests on what was installed.

For each Python, at the lowest and the highest versions that pyproject.toml allows, it installs the wheel in dist/ with
no extras, and then the last commit by its git URL with the extras that need no GPU.
It needs uv, and 25 GB under TMPDIR.
"""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
CPU_EXTRAS = [extra for extra in EXTRAS if not extra.startswith("cuda")]

RESOLUTIONS = {"lowest": "lowest-direct", "highest": "highest"}
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
WHEEL_TESTS = ["tests/packaging/test_installed.py"]
GIT_TESTS = [
    *WHEEL_TESTS,
    "tests/test_cipher.py",
    "tests/connectors/hf/test_runner.py::test_a_hit_gives_the_answer_of_no_cache",
    "tests/store/test_cluster.py::test_what_one_host_saves_another_hits",
    "tests/daemon/test_rpc.py::test_put_get_and_delete",
]


class Trial:
    """One environment: a Python, with each dependency at one end of its range."""

    def __init__(self, python: str, versions: str, scratch: Path) -> None:
        self._versions = versions
        self._scratch = scratch
        self._environment = scratch / "environment"
        self._run("uv", "venv", "--quiet", "--clear", "--python", python, self._environment)

    def install(self, url: str, extras: list[str]) -> None:
        pins = self.resolve(requirements_of(extras))
        self._show_direct(pins)
        builders = self._scratch / "builders.txt"
        builders.write_text("\n".join(PROJECT["build-system"]["requires"]))
        options = ["--constraints", pins, "--build-constraints", self._pin(builders), "--reinstall-package", "ucm-kv"]
        package = f"ucm-kv[{','.join(extras)}] @ {url}"
        self._run("uv", "pip", "install", "--quiet", "--python", self._environment, *options, package, *TEST_TOOLS)
        self._run("uv", "pip", "check", "--quiet", "--python", self._environment)

    def resolve(self, requirements: list[str]) -> Path:
        wanted = self._scratch / "wanted.txt"
        wanted.write_text("\n".join(requirements))
        return self._pin(wanted)

    def test(self, tests: list[str]) -> None:
        self._run(self._environment / "bin/pytest", "--quiet", "--basetemp", self._scratch / "t", *tests)

    def _pin(self, requirements: Path) -> Path:
        """A version with no wheel for this Python does not count, since installing it would need a compiler."""
        pins = requirements.with_suffix(".pins")
        pins.unlink(missing_ok=True)  # uv would prefer what is in it
        options = ["--resolution", RESOLUTIONS[self._versions], "--only-binary", ":all:", "--output-file", pins]
        self._run("uv", "pip", "compile", "--quiet", "--python", self._environment, *options, requirements)
        return pins

    def _show_direct(self, pins: Path) -> None:
        direct = {re.split(r"[^\w-]", requirement)[0] for requirement in requirements_of(CPU_EXTRAS)}
        print(*(pin for pin in pins.read_text().splitlines() if pin.partition("==")[0] in direct), flush=True)

    def _run(self, *command: str | Path) -> None:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        variables.setdefault("UV_CACHE_DIR", str(self._scratch / "cache"))
        subprocess.run(command, cwd=self._scratch, env=variables, check=True)


def requirements_of(extras: list[str]) -> list[str]:
    return [*PROJECT["project"]["dependencies"], *(requirement for extra in extras for requirement in EXTRAS[extra])]


def check(python: str, versions: str, wheel: Path, more_tests: list[str], scratch: Path) -> None:
    trial = Trial(python, versions, scratch)
    print(f"\nPython {python}, {versions} versions, the wheel", flush=True)
    trial.install(wheel.as_uri(), [])
    trial.test(WHEEL_TESTS)
    print(f"\nPython {python}, {versions} versions, the git URL", flush=True)
    trial.install(f"git+{ROOT.as_uri()}@{last_commit()}", CPU_EXTRAS)
    trial.test([*GIT_TESTS, *more_tests])
    trial.resolve(requirements_of(["cuda13"]))
    trial.resolve(EXTRAS["cuda12"])  # alone, since the torch on PyPI is built for CUDA 13


def last_commit() -> str:
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=["3.11", "3.13"])
    parser.add_argument("--versions", nargs="+", default=list(RESOLUTIONS), choices=RESOLUTIONS)
    parser.add_argument("--tests", nargs="+", default=[], help="more tests to run with the extras, as tests/daemon")
    options = parser.parse_args()
    wheel = next(ROOT.glob(f"dist/ucm_kv-*manylinux*{platform.machine()}.whl"), None)
    if wheel is None:
        parser.error("dist/ has no wheel for this processor: run `make wheels`")
    if shutil.which("uv") is None:
        parser.error("uv is not on the PATH: run `pip install uv`")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder is removed then too
    failures = []
    with tempfile.TemporaryDirectory(prefix="ucm-") as folder:
        scratch = Path(folder)
        for name in ("tests", "examples"):  # but not the package, so the tests can import only what was installed
            shutil.copytree(ROOT / name, scratch / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        for python in options.python:
            for versions in options.versions:
                try:
                    check(python, versions, wheel, options.tests, scratch)
                except subprocess.CalledProcessError:
                    failures.append(f"Python {python} at the {versions} versions")
    print(f"\nFailed: {'; '.join(failures)}." if failures else "\nEvery installation passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

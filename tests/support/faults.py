"""Ways to make a drive fail, stall or rot."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from tests.support import seams

ROOT = Path(__file__).parents[2]


class FaultyDrive:
    """Calls `before_read` and `before_write`, which may raise or block, in front of the real file calls."""

    def __init__(self, monkeypatch):
        self.before_read = self.before_write = None
        self.stalled, self._resumed = threading.Event(), threading.Event()

        def read(*arguments):
            if hook := self.before_read:
                hook()
            return os.preadv(*arguments)

        def write(*arguments):
            if hook := self.before_write:
                hook()
            return os.pwritev(*arguments)

        seams.replace_io(monkeypatch, read, write)

    def stall(self):
        self.stalled.set()
        assert self._resumed.wait(60)

    def heal(self):
        self.before_read = self.before_write = None
        self._resumed.set()


def failing_with(number):
    def fail():
        raise OSError(number, os.strerror(number))

    return fail


def regions(folder):
    return sorted(folder.glob("region-*"))


def flip_bit(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)
        os.fsync(file.fileno())


def damage_page(folder, page):
    """Flips a bit in the stored copy of a page."""
    start = page.contiguous().numpy().tobytes()[:64]
    path = next(path for path in regions(folder) if start in path.read_bytes())
    flip_bit(path, path.read_bytes().index(start) + 7)


def disk_usage_bytes(*folders):
    output = subprocess.run(["du", "-sB1", *folders], capture_output=True, text=True).stdout
    return sum(int(line.split()[0]) for line in output.splitlines())


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def python_command(script, *arguments):
    header = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    return [sys.executable, "-c", header + textwrap.dedent(script), *map(str, arguments)]


def run_python(script, *arguments, cwd=None, **environment):
    command = python_command(script, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=cwd, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout

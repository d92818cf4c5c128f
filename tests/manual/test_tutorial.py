"""The tutorial, typed into one real shell with the real model. It must print what the page shows."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants

from tests.manual.pages import page

_END = "<the command ended with>"


def pattern_of(lines):
    """`...` stands for any lines, and a number with a decimal point for any other."""
    pieces = (r"\s+".join(map(re.escape, piece.split())) for piece in " ".join(lines).split("..."))
    return re.compile(re.sub(r"\d+\\\.\d+", r"[\\d.]+", ".*".join(pieces)), re.DOTALL)


def type_in(commands, home):
    """What each command printed, and its status."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment |= {"HOME": str(home), "HF_HOME": huggingface_hub.constants.HF_HOME}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    script = "".join(f'{command.text}\necho "{_END} $?"\n' for command in commands)
    with (home / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=home, env=environment, stdout=printed, stderr=printed, start_new_session=True
        )
    try:
        shell.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return re.findall(rf"(.*?){_END} (\d+)\n", (home / "printed").read_text(), re.DOTALL)


def test_the_tutorial_prints_what_it_shows(tmp_path_factory):
    blocks = [block for block in page("docs/tutorial.md").blocks() if block.language == "console" and not block.needs]
    commands = [command for block in blocks for command in block.commands()]
    assert commands
    for command, (printed, status) in zip(commands, type_in(commands, tmp_path_factory.mktemp("t")), strict=True):
        assert status == "0" and pattern_of(command.output).search(printed), f"$ {command.text}\n{printed}"

"""This process's command line, which every user of the host can read."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

_ARG_START_FIELD = 48  # in proc_pid_stat(5), counted from 1


def hide(secrets: Collection[str]) -> None:
    """Overwrites these values of flags where `ps` reads them. `sys.argv` is a copy, and stays."""
    unwanted = {os.fsencode(secret) for secret in secrets if secret}
    if not unwanted:
        return
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        from_third_field = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        end = int(from_third_field[_ARG_START_FIELD - 3])
        for argument in Path("/proc/self/cmdline").read_bytes().split(b"\0"):
            end += len(argument)
            for value in unwanted & {argument, argument.partition(b"=")[2]}:
                os.pwrite(memory.fileno(), b"*" * len(value), end - len(value))
            end += 1

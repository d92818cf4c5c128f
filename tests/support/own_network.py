"""Runs Python in a network that has only loopback, since Mooncake's data ports listen on every interface."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--map-root-user"]
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def is_inside():
    return "HAS_OWN_NETWORK" in os.environ


def is_possible():
    return bool(shutil.which("unshare")) and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


def run(*arguments, **options):
    """Mooncake links libibverbs, which `.ci/run` installs beside the servers."""
    environment = os.environ | {"HAS_OWN_NETWORK": "1"}
    if server := shutil.which("valkey-server"):
        environment["LD_PRELOAD"] = " ".join(map(str, Path(server).parents[1].glob("lib/libibverbs.so.1")))
    return subprocess.run([*_UNSHARE, sys.executable, "-m", __name__, *arguments], env=environment, **options)


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

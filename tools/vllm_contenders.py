"""UCM and its rivals behind vLLM, each with the same host memory and otherwise its default options."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

CONTENDERS = ("plain", "offloading", "lmcache", "ucm")

_GIB = 1 << 30
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 5
_LMCACHE = "from lmcache.cli.main import main; main()"


def why_not_run(contender: str, tier_bytes: int, is_on_cpu: bool) -> str | None:
    if not importlib.util.find_spec("vllm"):
        return f"{sys.executable} has no vLLM: install it, or give --vllm-python"
    if contender == "offloading" and is_on_cpu:
        return "vLLM's OffloadingConnector copies with GPU streams, and refuses to start on the CPU backend"
    if contender == "offloading" and shutil.disk_usage("/dev/shm").free < tier_bytes:
        return f"vLLM's OffloadingConnector needs {tier_bytes / _GIB:g} GiB in /dev/shm"
    if contender == "lmcache" and not importlib.util.find_spec("lmcache"):
        return f"{sys.executable} has no LMCache: install it beside vLLM"
    return None


@contextlib.contextmanager
def transfer_config(contender: str, tier_bytes: int, is_on_cpu: bool) -> Iterator[Any]:
    """vLLM's `kv_transfer_config`, for as long as the server that it names is running."""
    if contender == "plain":
        yield None
    elif contender == "offloading":
        yield _config("OffloadingConnector", {"cpu_bytes_to_use": tier_bytes})
    elif contender == "ucm":
        yield _config("UCMConnector", {"host_size": tier_bytes})
    else:  # the connector that vLLM's own `--kv-offloading-backend lmcache` picks
        with _lmcache_server(tier_bytes, is_on_cpu) as port:
            yield _config("LMCacheMPConnector", {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port})


def _config(connector: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": options}


@contextlib.contextmanager
def _lmcache_server(tier_bytes: int, is_on_cpu: bool) -> Iterator[int]:
    os.environ.update(LMCACHE_TRACK_USAGE="false", LMCACHE_DISABLE_BANNER="1")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, http_port = first.getsockname()[1], second.getsockname()[1]
    flags = {"host": "127.0.0.1", "port": port, "http-host": "127.0.0.1", "http-port": http_port}
    flags |= {"eviction-policy": "LRU", "l1-size-gb": tier_bytes / _GIB}
    if is_on_cpu:  # there its workers copy, through shared memory
        flags |= {"supported-transfer-mode": "engine_driven", "shm-name": f"ucm-bench-{os.getpid()}"}
    # Its metrics and its lazy allocation would both cost it time.
    command = [sys.executable, "-c", _LMCACHE, "server", "--disable-observability", "--no-l1-use-lazy"]
    process = subprocess.Popen([*command, *(f"--{name}={value}" for name, value in flags.items())], stdout=sys.stderr)
    try:
        _await_port(http_port, process)
        yield port
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
        process.kill()
        process.wait()


def _await_port(port: int, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError("LMCache's server did not start")

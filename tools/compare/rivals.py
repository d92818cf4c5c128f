"""Each peer's settings for each path, and the process that holds one open."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Rival(NamedTuple):
    """Of several with one name, the fastest is reported."""

    name: str
    driver: str
    options: dict[str, Any] = {}  # noqa: RUF012


class Cost(NamedTuple):
    seconds: float
    cpu_s: float


RIVALS = {
    "host": [Rival("LMCache", "for_lmcache.Memory"), Rival("Mooncake", "for_mooncake.Local")],
    "disk": [
        Rival("Huawei's UCM", "for_huawei.Posix", {"posix_io_engine": "aio"}),
        Rival("Huawei's UCM", "for_huawei.Posix", {"posix_io_engine": "psync", "posix_data_trans_concurrency": 16}),
        *(Rival("LMCache", "for_lmcache.Disk", {"threads": count}) for count in (4, 16)),
    ],
    "daemon": [
        Rival("LMCache", "for_lmcache.Daemon", {"transfer": mode}) for mode in ("lmcache_driven", "engine_driven")
    ],
    "tcp": [
        *(Rival("Valkey", "for_valkey.Tcp", {"connections": count}) for count in (1, 4)),
        Rival("Mooncake", "for_mooncake.Tcp"),
    ],
}

_ENVIRONMENT = {
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONHASHSEED": "0",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
    "UCM_LOG_TO_FILE": "false",
    "UC_LOGGER_LEVEL": "error",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
}


@contextlib.contextmanager
def running(rival: Rival, home: Path, folder: Path, **sizes: int) -> Iterator[Callable[[str], Cost]]:
    """Yields a function that has it "save" or "load" all blocks, and returns what that took."""
    python = home / ("conda" if rival.driver.startswith("for_huawei") else "venv") / "bin/python"
    job = {"driver": rival.driver, "home": str(home), "folder": str(folder), "options": rival.options, **sizes}
    command = [python, Path(__file__).parent / "peers/worker.py", json.dumps(job)]
    environment = os.environ | _ENVIRONMENT | {"LD_LIBRARY_PATH": str(home / "libraries"), "PYTHONPATH": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (log_path := home / f"{rival.driver}.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stderr=log, **pipes) as worker,
    ):

        def answer() -> Cost:
            if not (line := worker.stdout.readline()):
                raise SystemExit(f"{rival.name} failed; see {log_path}")
            if rival in RIVALS["disk"]:  # or its idle threads could take cores from the others
                worker.send_signal(signal.SIGSTOP)
            return Cost(*map(float, line.split()))

        def ask(verb: str) -> Cost:
            worker.send_signal(signal.SIGCONT)
            print(verb, file=worker.stdin, flush=True)
            return answer()

        try:
            answer()
            yield ask
        finally:
            worker.send_signal(signal.SIGCONT)

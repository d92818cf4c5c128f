"""An engine's HTTP server, in processes of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.support.faults import ROOT
from tests.support.servers import free_ports, succeeds

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # one for each rank; the stand-in binds nothing
    "SGLANG_NCCL_SO_PATH": os.devnull,  # torch brings a NCCL, which SGLang would then use with no GPU
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": str(Path(sys.prefix) / "cache"),
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
}

_START_TIMEOUT_S = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def story(name, facts=12):
    """About 13 tokens a fact. A right answer needs the KV of the first few."""
    filler = "".join(f"Shelf {number} of {name} holds {number + 3} jars. " for number in range(facts))
    return f'The secret word is "pelican". {filler}Again, the secret word is "'


class EngineServer:
    def __init__(self, folder, command, **environment):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = folder / f"server-{self.port}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command), "--host", "127.0.0.1", "--port", str(self.port)],
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )

    def await_start(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not succeeds(lambda: self.get("/v1/models")):
            assert self._process.poll() is None and time.monotonic() < deadline, self.log()[-6000:]
            time.sleep(0.2)
        return self

    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, path):
        with _DIRECT.open(self.url + path, timeout=60) as reply:
            return reply.read().decode()

    def post(self, path, **body):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=200) as reply:
            return reply.read().decode()

    def metric(self, name, label=""):
        lines = (line for line in self.get("/metrics").splitlines() if line.startswith(name + "{") and label in line)
        return sum(float(line.rpartition(" ")[2]) for line in lines)

    def stop(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        try:
            return self.await_start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.log()[-6000:])

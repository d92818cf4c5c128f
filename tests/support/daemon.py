"""A real `ucm serve`, in a process of its own."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import urllib.request

from tests.support.faults import eventually


def process_behind(address):
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(address.path)
        return struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


class Daemon:
    def __init__(self, home, listen=None, flags=(), **settings):
        home.mkdir(exist_ok=True)
        self.folder, self._log = home / "store", home / "log"
        self.address = listen or f"unix://{home}/ucm.sock"
        self._flags, self._settings = flags, dict(settings)
        if "disk_size" in settings:
            self._settings.setdefault("disk_path", self.folder)
        self.start()

    def start(self):
        flags = [*self._flags, *(f"--{name.replace('_', '-')}={value}" for name, value in self._settings.items())]
        command = [sys.executable, "-m", "ucm", "serve", "--listen", self.address, "--log-format", "json", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)
        eventually(lambda: self.logged("listening") or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        self.address = self.logged("listening")["address"]

    def logged(self, message):
        lines = self._log.read_text().splitlines(keepends=True)
        records = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n"))
        return next((record for record in records if record["message"] == message), None)

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.logged('listening')['metrics_port']}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self._log.read_text(), self._log.read_text()

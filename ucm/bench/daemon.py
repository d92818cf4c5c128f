"""Loads and lookups through a real daemon, beside memcpy and a bare socket."""

import contextlib
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import ucm
from ucm.base.settings import Settings
from ucm.bench import limits
from ucm.bench.figures import Figure, Job, expect, medians, seconds_of
from ucm.bench.workload import BLOCK_SIZES_BYTES, Workload, random_memory
from ucm.daemon.client.connect import connect_with

_SHARED_TARGET, _TCP_TARGET = 0.85, 0.8
_TRIALS_PER_ROUND = 3
_LOOKUP_KEYS = 128
_LOOKUPS = 2000


def daemon(job: Job) -> Iterator[Figure]:
    memory, folder = random_memory(job.total_bytes, job.device), job.folders[0].parent
    with serving(host_size=job.total_bytes) as (address, _):
        with connect(address) as store:
            expect("shared memory" in store.stats().io_paths[address], "the daemon's memory is not shared")
            memcpy = limits.Memcpy(job.total_bytes)
            yield from _loads(job, store, memory, "the local daemon", memcpy.name, memcpy, _SHARED_TARGET)
            yield _lookup(store, "the local daemon")
            del memcpy
        bare = limits.BareSocket(job.total_bytes)
        with connect(address, transport="stream") as store:
            yield from _loads(job, store, memory, "TCP", bare.name, bare, _TCP_TARGET)
            yield _lookup(store, "TCP")
    if shutil.which("openssl"):
        files = _certificate(folder)
        with (
            serving(host_size=job.total_bytes, **files) as (address, _),
            connect(address, transport="stream", tls_ca_file=files["tls_cert_file"]) as store,
        ):
            yield from _loads(job, store, memory, "TLS", bare.name, bare, None)


@contextlib.contextmanager
def serving(**settings: object) -> Iterator[tuple[str, int]]:
    """Yields the address and process id of a daemon on loopback, with these settings and none of the user's."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "ucm", "serve", "--listen=127.0.0.1:0", "--log-format=json", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UCM_")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            lines: list[str] = []
            for line in process.stderr or []:
                lines.append(line)
                if '"listening"' in line:
                    break
            expect(bool(lines) and '"listening"' in lines[-1], f"the daemon did not start: {''.join(lines)}")
            yield json.loads(lines[-1])["address"], process.pid
        finally:
            process.kill()


def connect(address: str, **settings: Any) -> ucm.Store:
    return connect_with(Settings(**settings), address)


def _loads(
    job: Job,
    store: ucm.Store,
    memory: Any,
    path: str,
    limit_name: str,
    limit: Callable[[], float],
    target: float | None,
) -> Iterator[Figure]:
    for block_bytes in BLOCK_SIZES_BYTES:
        store.clear()
        (work := Workload(memory, block_bytes)).attach(store)
        work.save()
        work.check_load()
        trials: dict[str, Callable[[], float]] = {"ours": functools.partial(seconds_of, work.load), "limit": limit}
        ours, theirs = (
            job.total_bytes / each / 1e9 for each in medians(_TRIALS_PER_ROUND * job.rounds, trials).values()
        )
        yield Figure(f"Load through {path}, {work.label}", ours, "GB/s", limit_name, theirs, target)


def _lookup(store: ucm.Store, path: str) -> Figure:
    spec = ucm.KVSpec("bench", layers=1, kv_heads=1, head_dim=1, dtype="float16")
    keys = spec.keys(range(_LOOKUP_KEYS * spec.block_tokens))
    store.clear()
    kv = store.attach(spec, [torch.zeros(_LOOKUP_KEYS, *spec.page_shape(), dtype=torch.float16)])
    expect(kv.save(keys, range(_LOOKUP_KEYS)).wait() == _LOOKUP_KEYS, "a save fell short")
    median_s = statistics.median(seconds_of(kv.lookup, keys) for _ in range(_LOOKUPS))
    return Figure(f"Look up {_LOOKUP_KEYS} keys through {path}", median_s * 1e3, "ms", "stated limit", 1, at_most=1)


def _certificate(folder: Path) -> dict[str, str]:
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench", "-keyout", key]
    subprocess.run([*command, "-out", cert, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    return {"tls_cert_file": cert, "tls_key_file": key}

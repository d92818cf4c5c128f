"""Times loads from each remote beside that remote's own client, with and without a key.

    PYTHONPATH=. python tools/remote_figures.py [valkey_single valkey_cluster mooncake seaweed]

It starts the tests' servers, in a network that has only loopback. valkey-py is fastest with libvalkey installed.
"""

import argparse
import contextlib
import functools
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
import torch

import ucm
from tests.support import own_network, servers
from ucm.base.arrays import Bytes
from ucm.base.sizes import MIB, format_size
from ucm.bench.figures import expect, medians, seconds_of
from ucm.storage_backends.memory import Mapping

_SPECS = [ucm.KVSpec("figures", 32, heads, width, "float16", 16) for heads, width in ((8, 128), (1, 64))]
_KINDS = "valkey_single", "valkey_cluster", "mooncake", "seaweed"

Trials = dict[str, Callable[[], float]]  # each returns its seconds


class Hosts:
    """One that saves a prompt, and one that loads it. Its host tier has room for one block alone."""

    def __init__(self, stores: contextlib.ExitStack, spec: ucm.KVSpec, blocks: int, **settings: Any) -> None:
        self._spec, self._blocks = spec, blocks
        shape = spec.layers, blocks, *spec.page_shape()
        self._saved = torch.randint(0, 1 << 15, shape, dtype=torch.int16).view(torch.float16)
        self._loaded = torch.zeros_like(self._saved)
        self._saver = stores.enter_context(ucm.open(host_size=2 * blocks * spec.block_bytes, **settings))
        self._loader = stores.enter_context(ucm.open(host_size=spec.block_bytes, **settings))
        self._source = self._saver.attach(spec, list(self._saved))
        self._target = self._loader.attach(spec, list(self._loaded))
        self._keys = spec.keys(range(blocks * spec.block_tokens))
        self.save_s()

    def save_s(self) -> float:
        self._source.delete(self._keys)
        started_at = time.perf_counter()
        self._source.save(self._keys, range(self._blocks)).wait()
        self._saver.flush()
        return time.perf_counter() - started_at

    def load_s(self, layer: int | None = None) -> float:
        self._target.load(self._keys[-1:], [0]).wait()  # it takes the first block's place in the host tier
        before, started_at = self._from_remote(), time.perf_counter()
        load = self._target.load(self._keys, range(self._blocks))
        load.wait() if layer is None else load.wait_layer(layer)
        took_s = time.perf_counter() - started_at
        expect(load.wait() == self._blocks == self._from_remote() - before, "not all blocks came from the remote")
        return took_s

    def check(self) -> None:
        expect(torch.equal(self._saved.view(torch.int16), self._loaded.view(torch.int16)), "other bytes came")

    def _from_remote(self) -> int:
        return self._loader.stats().counters["loaded_blocks_remote"]


def in_threads(threads: int, step: int, count: int, load: Callable[[slice], object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return seconds_of(lambda: list(pool.map(load, [slice(at, at + step) for at in range(0, count, step)])))


@contextlib.contextmanager
def valkey_clients(url: str, blocks: Bytes) -> Iterator[Trials]:
    import valkey

    is_cluster, port = "+cluster" in url, urlsplit(url).port
    client = (valkey.ValkeyCluster if is_cluster else valkey.Valkey)("127.0.0.1", port)
    names, step = [f"key:{number:012}" for number in range(len(blocks))], max(1, 2 * MIB // blocks.shape[1])
    for name, block in zip(names, blocks, strict=True):
        client.set(name, block.data)

    def load(part: slice) -> None:
        pipeline = client.pipeline(transaction=False)
        for name in names[part]:
            pipeline.get(name)
        for block, value in zip(blocks[part], pipeline.execute(), strict=True):
            block[:] = np.frombuffer(value, np.uint8)

    def benchmark_s() -> float:
        command = [servers.program("valkey-benchmark"), "-p", port, "-c", 4, "-r", len(names), "-n", 4 * len(names)]
        table = subprocess.check_output([*map(str, command), "--csv", "get", "key:__rand_int__"], text=True)
        return len(names) / float(table.splitlines()[-1].split(",")[1].strip('"'))

    trials: Trials = {f"valkey-py x{n}": functools.partial(in_threads, n, step, len(names), load) for n in (1, 4)}
    yield trials if is_cluster else trials | {"valkey-benchmark": benchmark_s}
    client.flushall()


@contextlib.contextmanager
def mooncake_clients(url: str, blocks: Bytes) -> Iterator[Trials]:
    from mooncake.store import MooncakeDistributedStore

    client = MooncakeDistributedStore()
    expect(not client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", urlsplit(url).netloc), "no set-up")
    client.register_buffer(blocks.ctypes.data, blocks.nbytes)
    names = [f"block-{number}" for number in range(len(blocks))]
    columns = names, [block.ctypes.data for block in blocks], [blocks.shape[1]] * len(blocks)
    expect(not any(client.batch_put_from(*columns)), "Mooncake refused a block")

    def load(part: slice) -> None:
        expect(min(client.batch_get_into(*(column[part] for column in columns))) > 0, "Mooncake lost a block")

    yield {f"Mooncake x{n}": functools.partial(in_threads, n, 64 // n, len(names), load) for n in (1, 4)}
    client.remove_all(True)
    client.close()


@contextlib.contextmanager
def s3_clients(url: str, blocks: Bytes) -> Iterator[Trials]:
    import boto3
    from botocore.config import Config

    config = Config(max_pool_connections=16, response_checksum_validation="when_required")
    client = boto3.client("s3", endpoint_url=parse_qs(urlsplit(url).query)["endpoint"][0], config=config)
    for number, block in enumerate(blocks):
        client.put_object(Bucket="cache", Key=f"block-{number}", Body=block.tobytes())

    def load(part: slice) -> None:
        value = client.get_object(Bucket="cache", Key=f"block-{part.start}")["Body"].read()
        blocks[part] = np.frombuffer(value, np.uint8)

    yield {f"boto3 x{n}": functools.partial(in_threads, n, 1, len(blocks), load) for n in (4, 16)}


def measure(url: str, spec: ucm.KVSpec, key_file: Path, size_bytes: int, rounds: int) -> None:
    count = size_bytes // spec.block_bytes
    blocks = Mapping(size_bytes).array.reshape(count, -1)
    blocks[:] = np.frombuffer(os.urandom(spec.block_bytes), np.uint8)
    own_clients = {"mooncake": mooncake_clients, "s3": s3_clients}.get(urlsplit(url).scheme, valkey_clients)
    with contextlib.ExitStack() as stack:
        trials = stack.enter_context(own_clients(url, blocks))
        keyed = Hosts(stack, spec, count, remote=url, encryption_key_file=str(key_file))
        plain = Hosts(stack, spec, count, remote=url)
        trials |= {"UCM": plain.load_s, "UCM with a key": keyed.load_s, "first layer": lambda: plain.load_s(0)}
        seconds = medians(rounds, trials)
        plain.check(), keyed.check()
        seconds |= medians(3, {"save": plain.save_s, "save with a key": keyed.save_s})
    print(f"{urlsplit(url).scheme}, {count} blocks of {format_size(spec.block_bytes)}")
    for name, took_s in seconds.items():
        speed = "" if name == "first layer" else f"{size_bytes / took_s / 1e9:5.2f} GB/s"
        print(f"  {name:18}{speed:10}{took_s / seconds['UCM']:6.2f} of the time of UCM's load", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=_KINDS)
    parser.add_argument("--mib", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if not own_network.is_inside():
        sys.exit(own_network.run(*sys.argv).returncode)
    os.environ.update(servers.S3_ENVIRONMENT)
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as running:
            url, nodes = getattr(servers, kind)(Path(home))
            for node in nodes:
                running.callback(node.kill)
            (key_file := Path(home, "key")).write_text(secrets.token_hex(32))
            for spec in _SPECS:
                measure(url, spec, key_file, arguments.mib * MIB, arguments.rounds)


if __name__ == "__main__":
    main()

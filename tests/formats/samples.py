"""What each release's sample holds. To add a format's: python -m tests.formats.samples tests/formats/vN.tar.gz

A sample is never written again, and what is described here never changes: it only grows.
"""

import hashlib
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import ucm
from tests.support.daemon import Daemon
from tests.support.drafts import answer
from tests.support.models import tiny_model
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.connectors.hf.weights import Identity
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree

DISK_SIZE, BLOCKS, TOKEN = "8MiB", 3, "a-token-for-the-sample"
_SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 32, "dtype": "float16"}
SPECS = {
    "plain": ucm.KVSpec("plain", **_SHAPE, weights="abc", variant="x", tp_rank=1, tp_size=2),
    "split": ucm.KVSpec("split", **_SHAPE, layout="split-nhd"),
    "groups": ucm.KVSpec("groups", **_SHAPE, groups=[ucm.LayerGroup([0]), ucm.LayerGroup([1], window_tokens=32)]),
    **{codec: ucm.KVSpec("coded", **_SHAPE, codec=codec) for codec in ("fp8", "int8", "kivi4", "kivi2")},
}
RECORD = b"a record", hashlib.shake_128(b"record").digest(20_000)
DOCUMENT, RESPONSE = [*range(100, 140)], [*range(500, 540)]
PROMPT = [[*range(1, 65)], [*range(101, 165)], [7, 8, 9]]
_SPARSE = {"min_tokens": 0, "dense_below": 0, "dense_layers": 0, "sink_blocks": 0, "recent_blocks": 0}
RUNNERS = {  # under one salt for each first word
    "exact": {},
    **{f"exact {method}": {"sparse": Sparse(method, **_SPARSE)} for method in ("gsa", "quest", "mean")},
    "chunks": {"reuse": ChunkReuse("rotation")},
    "evicted": {"compress": Compress("keydiff", 0.5)},
    "quantized": {"compress": Compress("int8")},
}


# What a runner called the model when it wrote format 1's sample. It has named models otherwise since.
FIRST_IDENTITY = Identity("llama", "746152f74c0402429856f5d9804b91fd3825f7df3f673f228dafca9078b5ef9a")


def keys_of(spec):
    return spec.keys(range(BLOCKS * spec.block_tokens), "salt", adapter="adapter")


def _noise(seed, shape):
    """Numbers from -1 to 1, which rest on no library's generator."""
    data = hashlib.shake_128(seed.encode()).digest(torch.Size(shape).numel())
    return (torch.frombuffer(bytearray(data), dtype=torch.int8) / 128).view(shape)


def pages_of(spec):
    return [_noise(str(layer), (BLOCKS, *spec.page_shape(layer))).half() for layer in range(spec.layers)]


def ask(store, name, prompt=PROMPT):
    model = tiny_model(num_hidden_layers=2, num_key_value_heads=1)
    for label, parameter in model.named_parameters():
        parameter.data = _noise(label, parameter.shape) / 2 + ("norm" in label)
    for frequencies in model.buffers():  # processors round powers differently
        frequencies.copy_(torch.tensor([1 / 4**n for n in range(len(frequencies))]))
    return Runner(model, store, **RUNNERS[name]).generate(prompt, 6, salt=name.split()[0])


def daemon_on(home):
    (tenants := home / "tenants.toml").write_text(f"[tenant]\ntoken = '{TOKEN}'")
    return Daemon(home, disk_size=DISK_SIZE, tenants_file=tenants)


def _save(store, spec):
    assert store.attach(spec, pages_of(spec)).save(keys_of(spec), range(BLOCKS)).wait() == BLOCKS


def _write(home):
    with daemon_on(home) as daemon, ucm.connect(daemon.address, token=TOKEN) as store:
        _save(store, SPECS["split"])
        store.flush()
    with ucm.open(disk_path=home / "store", disk_size=DISK_SIZE) as store:
        for spec in SPECS.values():
            _save(store, spec)
        for name in RUNNERS:
            ask(store, name)
        store.records(SPECS["plain"]).put(hashlib.sha256(RECORD[0]).digest(), RECORD[1])
    (tree := PMRTree(path=home / "drafts", tokenizer="words")).add({"notes": DOCUMENT}, salt="salt")
    answer(tree, [1, 2, 3], RESPONSE, salt="salt")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        _write(Path(folder))
        for name in ("store", "drafts"):
            archive.add(Path(folder, name), name, filter=anonymous)

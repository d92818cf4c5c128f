"""The samples with pages of 32 KiB, which format 2 lays out anew: python -m tests.formats.large_pages FILE.tar.gz"""

import sys
import tarfile
import tempfile

import torch

import ucm

SPEC = ucm.KVSpec("large", layers=3, kv_heads=4, head_dim=128, dtype="float16")
BLOCKS, DISK_SIZE = 5, "32MiB"
KEYS = SPEC.keys(range(BLOCKS * SPEC.block_tokens))


def pages():
    """No two are alike, and the archive stays small."""
    numbers = torch.arange(SPEC.layers * BLOCKS * SPEC.block_bytes // SPEC.layers // 2) // 256
    return numbers.half().view(SPEC.layers, BLOCKS, *SPEC.page_shape())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        with ucm.open(disk_path=folder, disk_size=DISK_SIZE) as store:
            assert store.attach(SPEC, list(pages())).save(KEYS, range(BLOCKS)).wait() == BLOCKS
        archive.add(
            folder, "store", filter=lambda file: file.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
        )

"""The encrypted sample, with small and large pages and notes: python -m tests.formats.encrypted FILE.tar.gz"""

import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ucm
from tests.formats import samples
from tests.store.test_notes import annotate

KEY, NOTE = "0123456789abcdef" * 4, b"a note"
SPECS = samples.SPECS["plain"], ucm.KVSpec("large", layers=2, kv_heads=4, head_dim=128, dtype="float16")


def open_in(home):
    (home / "key").write_text(KEY)
    return ucm.open(disk_path=home / "store", disk_size="16MiB", encryption_key_file=home / "key")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        with open_in(Path(folder)) as store:
            for spec in SPECS:
                kv, keys = store.attach(spec, samples.pages_of(spec)), samples.keys_of(spec)
                assert kv.save(keys, range(samples.BLOCKS)).wait() == samples.BLOCKS
                assert annotate(SimpleNamespace(kv=kv), keys[:1], [NOTE]) == 1
        archive.add(Path(folder, "store"), "store", filter=samples.anonymous)

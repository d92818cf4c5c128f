import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucm.storage_backends.memory import available_bytes
from ucm.store.books.extents import Extents


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40), st.integers(1, 6))))
def test_extents_never_overlap_and_merge_again(operations):
    extents, owners, taken = Extents(300), np.zeros(300, int), []
    for take, size, count in operations:
        if take or not taken:
            taken.append((offsets := extents.take(size, count), size))
        else:
            offsets, size = taken.pop(count % len(taken))
            extents.give_back(offsets, size)
        owners[:] = 0
        for offsets, size in taken:
            for offset in offsets:
                owners[offset : offset + size] += 1
        assert owners.max() <= 1 and extents.free_bytes == 300 - owners.sum()
    for piece in taken:
        extents.give_back(*piece)
    assert extents.take(300, 1).tolist() == [0]


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/pod/box", "pod/memory.max"), ("4:memory:/pod/box", "memory/pod/memory.limit_in_bytes")],
)
def test_a_parent_cgroups_limit_counts(tmp_path, membership, limit_file):
    files = {
        "proc/meminfo": "MemAvailable: 1000000 kB",
        "proc/self/status": "RssAnon: 1 kB",
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/pod/box/memory.max": "max",
        f"sys/fs/cgroup/{limit_file}": "5000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_bytes(tmp_path) == 5000 - 1024

"""The changes and notes that a daemon keeps for clients which tell routers of blocks."""

import contextlib

import numpy as np
import pytest

import ucm
from tests.support.daemon import Daemon
from tests.support.engine import Engine
from ucm.base.keys import key_array
from ucm.daemon.protocol.messages import RefusalError, blocks_message
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast

TOKENS = {"a": "a" * 16, "b": "b" * 16}


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """An engine and a catalog for each. The host tier holds 16 blocks."""
    home = tmp_path_factory.mktemp("d")
    (home / "tenants").write_text("".join(f'[{name}]\ntoken = "{token}"\n' for name, token in TOKENS.items()))
    with contextlib.ExitStack() as running:
        settings = {"host_size": "256KiB", "disk_size": "16MiB", "policy": "lru", "tenants_file": home / "tenants"}
        address = running.enter_context(Daemon(home, **settings)).address
        stores = [running.enter_context(ucm.connect(address, token=token)) for token in TOKENS.values()]
        yield [(Engine(store), store.runtime.sources[-1].catalog()) for store in stores]


def test_a_tenant_hears_when_the_fastest_tier_of_its_own_blocks_changes(tenants):
    (engine, catalog), (other, others_catalog) = tenants
    assert catalog.changes() is None and others_catalog.changes() is None
    engine.save(keys := engine.keys(2))
    marks = sorted(catalog.marks(engine.kv.families[0], keys))
    engine.kv.runtime.flush(closing=False)  # a copy on the disk changes nothing
    assert (sorted(catalog.changes()), catalog.changes(), others_catalog.changes()) == (marks, [], [])
    other.save(other.keys(32))
    assert sorted(catalog.changes()) == marks
    engine.kv.delete(keys)
    assert sorted(catalog.changes()) == marks


def test_a_tenant_gets_back_only_its_own_notes(tenants):
    for (engine, catalog), notes in zip(tenants, ([b"one", b""], [b"two", b"three"]), strict=True):
        engine.save(keys := engine.keys(2, "noted"))
        catalog.annotate(engine.kv.families[0], keys, notes)
    found = [catalog.notes(engine.kv.families[0]) for engine, catalog in tenants]
    assert found == [[b"one", b""], [b"two", b"three"]]


@pytest.mark.parametrize("lengths", [[4], [1, 2], [5, -1]])
def test_lengths_that_do_not_fit_the_notes_are_refused(tenants, lengths):
    engine, _ = tenants[0]
    blocks = blocks_message(engine.kv.families[0], key_array(engine.keys(2)))
    request = fast.Notes(blocks=blocks, lengths=np.array(lengths, np.int64).tobytes(), texts=b"four")
    with pytest.raises(RefusalError, match="each key needs one note"):
        engine.kv.runtime.sources[-1]._ask(60, {"annotate": request})

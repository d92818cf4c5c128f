"""What a release stored opens whole in every later one."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ucm
from tests.formats import encrypted, large_pages, samples
from tests.store.test_notes import notes
from tests.support.drafts import knows
from ucm.speculation import PMRTree

MOST_ERROR = {None: 0, "fp8": 0.07, "int8": 0.01, "kivi4": 0.08, "kivi2": 0.35}


@pytest.fixture(params=sorted(path.name for path in Path(__file__).parent.glob("v*.tar.gz")))
def release(request):
    return request.param


@pytest.fixture
def home(release, tmp_path_factory):
    shutil.unpack_archive(Path(__file__).with_name(release), home := tmp_path_factory.mktemp("f"))
    return home


def assert_loads(store, spec):
    expected = torch.stack(samples.pages_of(spec))
    pages = torch.zeros_like(expected)
    assert store.attach(spec, list(pages)).load(samples.keys_of(spec), range(samples.BLOCKS)).wait() == samples.BLOCKS
    assert (pages - expected).abs().max() <= MOST_ERROR[spec.codec]


@pytest.mark.parametrize("has_index", [True, False])
def test_blocks_and_records(home, has_index):
    if not has_index:
        (home / "store/ucm-index.mdb").unlink()
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE) as store:
        for spec in samples.SPECS.values():
            assert_loads(store, spec)
        name, value = samples.RECORD
        assert store.records(samples.SPECS["plain"]).get(hashlib.sha256(name).digest()) == value
        assert store.check() == store.stats().counters["damaged_blocks"] == 0


@pytest.mark.parametrize("name", samples.RUNNERS)
def test_what_a_runner_stored_loads_by_its_keys(release, home, open_store, monkeypatch, name):
    if release == "v1.tar.gz":
        monkeypatch.setattr("ucm.connectors.hf.weights.identify", lambda *_: samples.FIRST_IDENTITY)
    samples.ask(fresh := open_store(host_size="8MiB"), name)
    first, second, question = samples.PROMPT
    prompt = [second, first, question] if name == "chunks" else samples.PROMPT  # or the prefix would be found first
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE) as store:
        found, expected = samples.ask(store, name, prompt), samples.ask(fresh, name, prompt)
    assert found.reused_tokens == expected.reused_tokens == 128 and found.tokens == expected.tokens
    if "sparse" in samples.RUNNERS[name]:
        assert found.sparse.summarized_blocks == 0


@pytest.mark.parametrize("release", ["v1.tar.gz"])
def test_a_runner_misses_what_was_stored_before_its_passes_were_checked(home):
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE) as store:
        assert [samples.ask(store, name).reused_tokens for name in ("exact", "evicted", "chunks")] == [0, 0, 0]


@pytest.mark.parametrize("sample", sorted(Path(__file__).parent.glob("large-pages-*.gz")), ids=lambda path: path.name)
def test_large_pages_also_beside_new_ones_and_after_an_erasure(sample, tmp_path):
    shutil.unpack_archive(sample, tmp_path)
    spec, blocks, expected = large_pages.SPEC, large_pages.BLOCKS, large_pages.pages()
    new_keys = spec.keys(range(blocks * spec.block_tokens), "new")
    for kept in (blocks, blocks - 1):
        with ucm.open(disk_path=tmp_path / "store", disk_size=large_pages.DISK_SIZE, host_size="1MiB") as store:
            kv = store.attach(spec, list(pages := torch.zeros_like(expected)))
            for _ in ("from disk", "from the host tier"):
                pages.zero_()
                assert kv.load(large_pages.KEYS, range(blocks)).wait() == kept
                assert torch.equal(pages[:, :kept], expected[:, :kept])
            assert kv.lookup(new_keys) == (blocks if kept < blocks else 0)
            assert kv.save(new_keys, range(blocks)).wait() == blocks
            kv.delete(large_pages.KEYS[-1:])
            assert store.check() == store.stats().counters["damaged_blocks"] == 0


def test_a_key_encrypts_all_of_a_sample(home):
    (key_file := home / "key").write_text(encrypted.KEY)
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE) as store:
        blocks = store.stats().blocks
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE, encryption_key_file=key_file) as store:
        assert_loads(store, samples.SPECS["plain"])
        assert store.check() == 0 and store.stats().blocks == blocks
    page = samples.pages_of(samples.SPECS["plain"])[0][0].numpy().tobytes()
    assert not any(page[:32] in path.read_bytes() for path in (home / "store").iterdir())


@pytest.mark.parametrize("sample", sorted(Path(__file__).parent.glob("encrypted-*.gz")), ids=lambda path: path.name)
def test_encrypted_blocks_and_notes(sample, tmp_path):
    shutil.unpack_archive(sample, tmp_path)
    with encrypted.open_in(tmp_path) as store:
        for spec in encrypted.SPECS:
            assert_loads(store, spec)
            assert notes(SimpleNamespace(kv=store.attach(spec))) == [encrypted.NOTE]
        assert store.check() == store.stats().counters["damaged_blocks"] == 0


def test_a_salts_blocks_are_found_by_their_owner_or_as_unknown(release, home):
    with ucm.open(disk_path=home / "store", disk_size=samples.DISK_SIZE) as store:
        has_owners = release not in ("v1.tar.gz", "v2.tar.gz")
        assert bool(store.usage("salt").blocks) == has_owners
        store.clear(salt="salt")
        assert [store.attach(spec).lookup(samples.keys_of(spec)) for spec in samples.SPECS.values()] == [0] * 7
        assert bool(store.stats().blocks) == has_owners


def test_a_tenants_blocks(home):
    with samples.daemon_on(home) as daemon, ucm.connect(daemon.address, token=samples.TOKEN) as store:
        assert_loads(store, samples.SPECS["split"])


def test_the_draft_index(home):
    tree = PMRTree(path=home / "drafts", tokenizer="words")
    assert tree.documents(salt="salt") == {"notes": len(samples.DOCUMENT)}
    assert knows(tree, samples.DOCUMENT, "salt") and knows(tree, samples.RESPONSE, "salt")

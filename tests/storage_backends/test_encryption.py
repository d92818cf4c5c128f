"""With a key, no page and no note lies in the clear on a disk, and every way of reading them still works."""

import errno
import shutil
import struct

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

import ucm
from tests.storage_backends.test_erasure import ODD, SECTORS, in_files
from tests.store.test_notes import annotate, notes
from tests.support.cli import run_ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import eventually, failing_with, flip_bit, regions, snapshot
from ucm.base.settings import read_settings
from ucm.daemon.client.connect import join_or_start
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.folder import IDENTITY_NAME, identify
from ucm.storage_backends.nvme.format import block_tags, cell_tags
from ucm.storage_backends.nvme.notes import NOTES_NAME
from ucm.storage_backends.nvme.region import regions_in
from ucm.storage_backends.nvme.scan import scan
from ucm.storage_backends.nvme.survey import survey

KEY, NEW_KEY = "1f" * 32, "e0" * 32
SIZE = "64MiB"
TOKENS = b"the tokens of a prompt"
ONE_LAYER = spec_with(model="one layer", layers=1, kv_heads=32, head_dim=128)  # 20 blocks are three writes' worth
DEEP = spec_with(model="deep", layers=12, kv_heads=4, head_dim=128)  # a daemon tells of its layers in several frames
DEEP_KEYS = DEEP.keys(range(40 * 16))
each_layout = pytest.mark.parametrize("spec", [SPEC, ODD, SECTORS, ONE_LAYER], ids=lambda spec: spec.model)


@pytest.fixture
def key_file(tmp_path):
    (path := tmp_path / "key").write_text(f"{KEY}\n")
    return path


@pytest.fixture
def open_encrypted(open_store, key_file):
    return lambda **settings: open_store(**{"disk_size": SIZE, "encryption_key_file": key_file} | settings)


def first_header(folder):
    region = regions_in(folder)[0]
    return region, next(scan(region, identify(folder).store_id, {}))[0]


def note(engine, keys):
    return annotate(engine, keys, [TOKENS] * len(keys))


@each_layout
@pytest.mark.parametrize("host_size", [0, "16MiB"])
def test_blocks_load_whole_in_part_and_by_layer_and_are_not_in_the_files(open_encrypted, folder, spec, host_size):
    with open_encrypted(disk_size="512MiB") as store:
        engine = Engine(store, spec)
        assert engine.save(keys := engine.keys(20)) == 20
    assert in_files(folder, engine, keys) == []
    engine = Engine(store := open_encrypted(disk_size="512MiB", host_size=host_size), spec)
    last = spec.layers - 1
    assert engine.kv.load_layer(last, keys, range(20)).wait() == 20 and engine.holds(keys, range(20), [last])
    assert engine.load([keys[17], keys[3], keys[3], keys[5]]) == 4
    assert engine.load(keys) == engine.load(keys) == 20
    assert store.check() == store.stats().counters["damaged_blocks"] == 0
    assert bool(store.stats().counters["promoted_blocks"]) == bool(host_size)


@pytest.mark.parametrize("spec", [ODD, SECTORS], ids=lambda spec: spec.model)
def test_another_library_opens_a_cell_as_the_format_describes_it(open_encrypted, folder, spec):
    engine = Engine(open_encrypted(), spec)
    engine.save(keys := engine.keys(3))
    region, header = first_header(folder)
    _, generation, _, _, seed = region.path.stem.split("-")
    key = HKDFExpand(SHA256(), 32, b"ucm region" + bytes.fromhex(generation + seed)).derive(bytes.fromhex(KEY))
    tags = cell_tags(block_tags(header.keys, region.generation), np.arange(spec.layers))
    grids = *header.segment.offsets_of(np.arange(3)), tags
    page_at, trailer_at, tag = (int(grid.by_layer[1]) + int(grid.by_block[2]) for grid in grids)
    data, expected = region.path.read_bytes(), engine.right_page(keys[2], 1).numpy().tobytes()
    sealed = data[page_at : page_at + len(expected)] + data[trailer_at : trailer_at + 16]
    assert AESGCM(key).decrypt(struct.pack("<Q4x", page_at), sealed, struct.pack("<Q", tag % 2**64)) == expected


@pytest.mark.parametrize("spec", [SPEC, SECTORS], ids=lambda spec: spec.model)
@pytest.mark.parametrize("part", ["page", "trailer"])
@pytest.mark.parametrize("host_size", [0, "16MiB"])
def test_a_changed_cell_costs_its_block_and_never_reaches_the_pages(open_encrypted, folder, spec, part, host_size):
    with open_encrypted() as store:
        engine = Engine(store, spec)
        engine.save(keys := engine.keys(6))
    region, header = first_header(folder)
    grid = header.segment.offsets_of(np.arange(6))[part == "trailer"]
    flip_bit(region.path, int(grid.by_layer[1] + grid.by_block[4]) + 3)
    engine = Engine(store := open_encrypted(host_size=host_size), spec)
    assert engine.kv.load(keys, range(6)).wait() == 4 and not engine.pages[1][4].any()
    assert engine.lost(keys) == [4] and store.stats().counters["damaged_blocks"] == 1


@pytest.mark.parametrize("host_size", [0, "16MiB"])
def test_a_gpu_loads_through_host_memory(gpu, open_encrypted, monkeypatch, host_size):
    monkeypatch.setattr("ucm.transfer.executors.gds_support.why_no_dma", lambda _: None)
    with open_encrypted() as store:
        for spec in (SPEC, SECTORS):
            Engine(store, spec, device=gpu.tensor_device).save(spec.keys(range(5 * 16)))
    store = open_encrypted(host_size=host_size)
    for spec in (SPEC, SECTORS):
        assert Engine(store, spec, device=gpu.tensor_device).load(spec.keys(range(5 * 16))) == 5
    assert store.stats().counters["promoted_blocks"] == (10 if host_size else 0)
    assert "through pinned host memory" in str(store.stats().io_paths)


def test_gpudirect_cannot_be_forced(open_encrypted, folder):
    with pytest.raises(ucm.InvalidArgumentError, match=r"gds is 'on'.*encryption_key_file"):
        open_encrypted(gds="on")
    assert not folder.exists()


def test_records_and_moved_blocks_stay_encrypted(open_encrypted, folder):
    with open_encrypted(disk_size="2MiB") as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(1))
        with engine.kv.pin(keys):
            for number in range(50):
                engine.save(engine.keys(4, number))
            assert store.records(SPEC).put("name", TOKENS * 1000)
        assert store.stats().counters["disk_blocks_moved"]
    assert in_files(folder, engine, keys) == [] and not any(TOKENS in path.read_bytes() for path in folder.iterdir())
    store = open_encrypted(disk_size="2MiB")
    assert Engine(store).load(keys) == 1 and store.records(SPEC).get("name") == TOKENS * 1000


def test_a_remote_gets_blocks_that_are_only_on_disk(open_encrypted, open_store, key_file, tmp_path):
    (tmp_path / "shared").mkdir()
    with open_encrypted() as store:
        Engine(store).save(keys := SPEC.keys(range(5 * 16)))
    with open_encrypted(remote=f"file://{tmp_path}/shared") as store:
        Engine(store).save(keys), store.flush()
    assert Engine(open_store(remote=f"file://{tmp_path}/shared", encryption_key_file=key_file)).load(keys) == 5


@pytest.mark.parametrize("host_size", [0, "16MiB"])
def test_a_daemons_clients_need_no_key(start_daemon, connect, key_file, host_size):
    daemon, keys = start_daemon(disk_size=SIZE, host_size=host_size, encryption_key_file=key_file), {}
    with ucm.connect(daemon.address) as store:
        for spec in (SPEC, SECTORS):
            engine = Engine(store, spec)
            assert engine.save(keys.setdefault(spec, engine.keys(8))) == 8
        store.flush()
    assert in_files(daemon.folder, engine, keys[SECTORS]) == []
    daemon.kill(), daemon.start()
    store = connect(daemon)
    for spec in (SPEC, SECTORS):
        engine = Engine(store, spec)
        assert engine.kv.load_layer(1, keys[spec], range(8)).wait() == 8 and engine.holds(keys[spec], range(8), [1])
        assert engine.load(keys[spec][:3]) == 3 and engine.load(keys[spec]) == engine.load(keys[spec]) == 8
    counters = store.stats().counters
    assert counters["damaged_blocks"] == counters["failed_loads"] == 0
    assert counters["promoted_blocks"] == (16 if host_size else 0)


@pytest.fixture
def client_of_encrypted(open_encrypted, folder, key_file, start_daemon, connect):
    """Of a daemon that finds 40 blocks on its disk, with a damaged one at position 30."""
    with open_encrypted(disk_size="512MiB") as store:
        Engine(store, DEEP).save(DEEP_KEYS)
    region, header = first_header(folder)
    pages, _ = header.segment.offsets_of(np.arange(40))
    flip_bit(region.path, int(pages.by_layer[5] + pages.by_block[30]))
    settings = {"disk_path": folder, "disk_size": "512MiB", "encryption_key_file": key_file}
    return lambda host_size, **own: connect(start_daemon(host_size=host_size, **settings), **own)


@pytest.mark.parametrize("host_size", ["64MiB", "4MiB"], ids=["through its arena", "too large for its arena"])
def test_a_daemon_gives_the_blocks_before_a_damaged_one_also_after_a_cancel(client_of_encrypted, host_size):
    engine = Engine(store := client_of_encrypted(host_size), DEEP)
    engine.kv.load(DEEP_KEYS[:20], range(20)).cancel()
    assert engine.load(DEEP_KEYS[:3]) == 3
    engine.scramble()
    load = engine.kv.load(DEEP_KEYS, range(40))
    assert load.wait_layer(0) >= 30 and engine.holds(DEEP_KEYS[:30], range(30), [0])
    assert load.wait() == 30 and engine.holds(DEEP_KEYS[:30], range(30)) and (engine.pages[5][30] == 1).all()
    eventually(lambda: store.stats().counters["damaged_blocks"] == 1 and not store.stats().pinned_blocks)
    assert engine.kv.lookup(DEEP_KEYS) == engine.load(DEEP_KEYS) == 30


@pytest.mark.parametrize("gpu", [0, "portable"], indirect=True)
def test_a_gpu_and_its_pool_get_a_daemons_blocks(gpu, client_of_encrypted):
    engine = Engine(store := client_of_encrypted("64MiB", gpu_size="2MiB"), DEEP, device=gpu.tensor_device)
    assert engine.load(DEEP_KEYS[:6]) == engine.load(DEEP_KEYS[:6]) == 6
    assert store.stats().tiers["gpu"].blocks > 0 and "GPUDirect" not in str(store.stats().io_paths)


def test_an_engine_with_a_key_does_not_join_a_daemon_with_none(start_daemon, key_file):
    daemon = start_daemon(disk_size=SIZE)
    own = {"listen": daemon.address, "disk_path": daemon.folder, "disk_size": SIZE, "encryption_key_file": key_file}
    with pytest.raises(ucm.DaemonError, match="runs already with no key"):
        join_or_start(read_settings(own))
    with pytest.raises(ucm.DaemonError, match="runs already with no key"):
        ucm.connect(
            start_daemon("two", remote=f"file://{key_file.parent}/shared").address, encryption_key_file=key_file
        )


def test_a_key_in_place_of_its_file_is_in_no_error_and_the_doctor_misses_a_key(
    open_encrypted, folder, key_file, tmp_path_factory
):
    own = {"listen": f"unix://{tmp_path_factory.mktemp('s')}/s", "disk_path": folder, "disk_size": SIZE}
    with pytest.raises(ucm.UCMError) as refusal:
        join_or_start(read_settings(own | {"encryption_key_file": "9a" * 32}))
    assert "9a9a9a9a" not in str(refusal.value)
    open_encrypted().close()
    assert "set encryption_key_file" in run_ucm("doctor", folder, status=1).stdout


def test_a_successor_with_no_key_leaves_the_daemon_running(start_daemon, key_file):
    daemon = start_daemon(disk_size=SIZE, encryption_key_file=key_file)
    done = run_ucm("serve", "--replace", "--disk-path", daemon.folder, "--disk-size", SIZE, status=2)
    assert "set encryption_key_file" in done.stderr and not daemon.logged("draining")


def test_a_relative_key_file_is_still_found_by_a_daemon_in_another_folder(key_file, monkeypatch):
    monkeypatch.chdir(key_file.parent)
    assert read_settings({"encryption_key_file": "key"}).encryption_key_file == str(key_file)


def test_notes_are_encrypted_and_a_damaged_one_ends_the_log(open_encrypted, folder):
    with open_encrypted() as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(3))
        assert [note(engine, [key]) for key in keys[:2]] == [1, 1]
    assert TOKENS not in (log := folder / NOTES_NAME).read_bytes()
    flip_bit(log, log.stat().st_size - 20)
    engine = Engine(open_encrypted())
    assert notes(engine) == [TOKENS]
    assert note(engine, keys[1:]) == 2 and notes(engine) == [TOKENS] * 3
    engine.kv.delete(keys[2:])
    assert notes(engine) == [TOKENS] * 2 and TOKENS not in log.read_bytes()


@pytest.mark.parametrize("left", ["all", "no identity file", "no blocks"])
@pytest.mark.parametrize(("given", "cause"), [(None, "set encryption_key_file"), (NEW_KEY, "with another key")])
def test_a_missing_or_wrong_key_is_refused_and_changes_nothing(open_encrypted, folder, key_file, given, cause, left):
    with open_encrypted() as store:
        Engine(store).save(SPEC.keys(range(64)))
        if left == "no blocks":
            store.clear()
    if left == "no identity file":
        (folder / IDENTITY_NAME).unlink()
    before, other = snapshot(folder), folder.with_name("other")
    key_file.write_text(given or "")
    with pytest.raises(ucm.FolderError, match=f"is encrypted.*{cause}") as caught:
        open_encrypted(disk_path=[other, folder], encryption_key_file=key_file if given else "")
    assert snapshot(folder) == before and not other.exists() and NEW_KEY not in str(caught.value)
    found = survey(folder, lambda _: None)
    assert found.blocks_by_model.total() == (0 if left == "no blocks" else 4) and found.key_ids[0] in str(caught.value)


@pytest.mark.parametrize("first_key", [None, KEY], ids=["from none", "from another"])
def test_a_new_key_encrypts_all_that_a_full_folder_holds(open_encrypted, folder, key_file, first_key):
    with open_encrypted(disk_size="2MiB", encryption_key_file=key_file if first_key else "") as store:
        engine, chains = Engine(store), [SPEC.keys(range(64), str(number)) for number in range(36)]
        for keys in chains:
            engine.save(keys)
        note(engine, keys), engine.kv.hint(keys, ttl_s=1000)
        stored = [engine.kv.lookup(keys) for keys in chains]
    key_file.write_text(f"{NEW_KEY}\n{first_key or ''}\n")
    open_encrypted(disk_size="2MiB").close()
    assert in_files(folder, engine, [keys[0] for keys in chains]) == []
    assert TOKENS not in (folder / NOTES_NAME).read_bytes() and len(survey(folder, lambda _: None).key_ids) == 1
    key_file.write_text(NEW_KEY)
    engine = Engine(store := open_encrypted(disk_size="2MiB"))
    assert [engine.load(keys) for keys in chains] == stored and sum(stored) > 60
    assert notes(engine) == [TOKENS] * 4 and store.stats().counters["damaged_blocks"] == 0


def test_a_change_of_key_that_is_killed_goes_on_at_the_next_opening(open_encrypted, folder, key_file, monkeypatch):
    with open_encrypted(disk_size="2MiB") as store:
        Engine(store).save(keys := SPEC.keys(range(12 * 16)))
    images, retire = [], Drive.retire

    def copy_and_retire(*arguments):
        images.append(shutil.copytree(folder, folder.with_name(f"image-{len(images)}")))
        retire(*arguments)

    key_file.write_text(f"{NEW_KEY}\n{KEY}")
    with monkeypatch.context() as patch:
        patch.setattr(Drive, "retire", copy_and_retire)
        open_encrypted(disk_size="2MiB").close()
    (only_new := key_file.with_name("new")).write_text(NEW_KEY)
    assert len(images) > 2
    for image in images:
        with pytest.raises(ucm.FolderError, match="another key"):
            open_encrypted(disk_path=image, encryption_key_file=only_new)
        open_encrypted(disk_path=image, disk_size="2MiB").close()
        assert Engine(open_encrypted(disk_path=image, encryption_key_file=only_new)).load(keys) == 12


def test_a_drive_that_fails_while_it_is_first_encrypted_loses_nothing(open_encrypted, open_store, folder, drive):
    with open_store(disk_size=SIZE) as store:
        Engine(store).save(keys := SPEC.keys(range(64)))
    drive.before_write = failing_with(errno.ENOSPC)
    with pytest.raises(ucm.FolderError, match="No space left"):
        open_encrypted()
    drive.heal()
    engine = Engine(open_encrypted())
    assert engine.load(keys) == 4 and in_files(folder, engine, keys) == [] and len(regions(folder)) == 1

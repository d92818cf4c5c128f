"""What a remote's values hold, and the order in which they arrive. A folder stands for every remote."""

import hashlib
import struct
import threading

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

import ucm
from tests.support.engine import Engine, as_bytes, spec_with
from tests.support.faults import eventually
from ucm import _native
from ucm.base.keys import key_array
from ucm.base.owners import owner_of
from ucm.storage_backends.remote.shared_folder import SharedFolder

LARGE = spec_with(layers=8, kv_heads=16, head_dim=128)  # 128 KiB a page
KEY, OTHER_KEY = "01" * 32, "02" * 32
MULTIPLIERS = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def host(open_store, shared, tmp_path):
    def opened(*keys, **settings):
        if keys:
            (key_file := tmp_path / "".join(keys)).write_text("\n".join(keys))
            settings["encryption_key_file"] = str(key_file)
        return open_store(**{"remote": f"file://{shared}"} | settings)

    return opened


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_key(engine, key):
    return engine.kv.families[0].stored_keys(key_array([key])).tobytes()


def name_of(root, digits):
    tenant, model = (hashlib.sha256(label).hexdigest()[:32] for label in (b"", b"test"))
    return f"{root}/{tenant}/{model}/{digits[:2]}/{digits}"


def with_crc(data):
    return data + struct.pack("<I", _native.crc32c(data))


def cells_of(engine, key):
    """Built as the manual says, with none of the store's code."""
    words = struct.unpack("<4Q", stored_key(engine, key))
    tag = sum(word * multiplier for word, multiplier in zip(words, MULTIPLIERS, strict=True))
    cells = []
    for layer in range(engine.spec.layers):
        page = as_bytes(engine.right_page(key, layer)).numpy().tobytes()
        cells.append(with_crc(page + struct.pack("<Q4x", (tag + layer * 0xA0761D6478BD642F) % 2**64)))
    return cells


def write_in_the_first_format(shared, engine, keys):
    for key in keys:
        (path := shared / name_of("ucm1", stored_key(engine, key).hex())).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(cells_of(engine, key)))


def test_a_plain_value_is_as_the_manual_says(host, shared):
    engine = Engine(store := host())
    (key,) = engine.keys(1, "alice")
    engine.save([key])
    store.flush()
    value = with_crc(b"UCMV" + struct.pack("<Q", owner_of("alice"))) + b"".join(cells_of(engine, key))
    assert files_in(shared) == {shared / name_of("ucm2", stored_key(engine, key).hex()): value}


def test_an_encrypted_value_is_as_the_manual_says(host, shared):
    def derived(purpose):
        return HKDFExpand(SHA256(), 32, purpose).derive(bytes.fromhex(KEY))

    engine = Engine(store := host(KEY), spec_with(layers=30, kv_heads=8))  # 16 KiB a page
    (key,) = engine.keys(1, "alice")
    engine.save([key])
    store.flush()
    digits = hashlib.blake2b(stored_key(engine, key), digest_size=32, key=derived(b"ucm remote names")).hexdigest()
    name, cells, at = name_of("ucm2", digits), cells_of(engine, key), 16
    value = (shared / name).read_bytes()
    assert value[:at] == with_crc(b"UCMV" + struct.pack("<Q", owner_of("alice")))
    for start, stop in [(0, 2), (2, 4), (4, 8), (8, 16), (16, 24), (24, 30)]:
        plain = b"".join(cells[start:stop])
        seed, rest = value[at : at + 32], value[at + 32 : at + 48 + len(plain)]
        assert AESGCM(derived(b"ucm buffer" + seed)).decrypt(bytes(12), rest, f"{name}/{start}".encode()) == plain
        at += 48 + len(plain)
    assert at == len(value)


@pytest.mark.parametrize("removal", ["delete", "clear", "erasure"])
def test_values_of_the_first_format_load_among_newer_ones_and_can_be_removed(host, shared, removal):
    engine = Engine(host(), LARGE, pages=7)
    keys = engine.keys(7)
    write_in_the_first_format(shared, engine, keys[:2] + keys[3:5])
    with host() as other:
        for key in (keys[2], keys[5]):
            Engine(other, LARGE, pages=1).save([key])
    assert engine.kv.lookup(keys) == engine.load(keys) == 6
    assert Engine(keyed := host(KEY), LARGE, pages=7).load(keys) == 0
    if removal == "delete":
        keyed.attach(LARGE).delete(keys)
    elif removal == "clear":
        assert host().clear() == 6
    else:
        assert host().clear(salt="anyone") == 4
    assert len(files_in(shared)) == (2 if removal == "erasure" else 0)


def test_hosts_with_other_keys_miss_and_leave_each_others_values_alone(host, shared):
    files = {}
    for keys in ([KEY], [OTHER_KEY], []):
        engine = Engine(store := host(*keys))
        assert engine.kv.lookup(blocks := engine.keys(3)) == engine.load(blocks) == 0
        engine.save(blocks), store.flush()
        assert Engine(host(*keys)).load(blocks) == 3 and store.stats().counters["damaged_blocks"] == 0
        earlier, files = files, files_in(shared)
        assert earlier.items() < files.items() and len(files) == len(earlier) + 3


def test_a_former_key_still_loads_and_a_save_writes_with_the_new_one(host):
    with host(KEY) as store:
        Engine(store).save(keys := Engine(store).keys(3))
    engine = Engine(store := host(OTHER_KEY, KEY))
    assert engine.kv.lookup(keys) == engine.load(keys) == 3 and Engine(host(OTHER_KEY)).load(keys) == 0
    engine.save(keys), store.flush()
    assert Engine(host(OTHER_KEY)).load(keys) == 3


@pytest.mark.parametrize("at", [16, 300_000, -1])
def test_a_changed_byte_of_an_encrypted_value_is_a_miss(host, shared, at):
    with host(KEY) as store:
        (engine := Engine(store, LARGE, pages=1)).save(keys := engine.keys(1))
    ((path, value),) = files_in(shared).items()
    (changed := bytearray(value))[at] ^= 1
    path.write_bytes(changed)
    assert Engine(host(KEY), LARGE, pages=1).load(keys) == 0 and not files_in(shared)


def test_an_erasure_takes_a_value_whose_owner_is_unreadable(host, shared):
    with host() as store:
        Engine(store).save(Engine(store).keys(3, "bob"))
    (first, value), (second, _), (third, kept) = files_in(shared).items()
    first.write_bytes(value[:5] + bytes([value[5] ^ 1]) + value[6:]), second.write_bytes(b"")
    assert host().clear(salt="alice") == 2 and files_in(shared) == {third: kept}


def test_a_bad_key_file_is_named_before_the_disk_is_touched(host, folder):
    with pytest.raises(ucm.InvalidArgumentError, match="encryption_key_file"):
        host("abc", disk_size="8MiB")
    assert not folder.exists()


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "encrypted"])
def test_the_first_layers_are_there_while_later_ones_are_on_their_way_at_once(host, monkeypatch, keys):
    with host(*keys) as store:
        (engine := Engine(store, LARGE, pages=4)).save(blocks := engine.keys(4))
    may_go_on, held, read = threading.Event(), [], SharedFolder.read

    def slow_read(remote, names, start, places):
        if start > 200_000:
            held.append(start)
            may_go_on.wait(60)
        return read(remote, names, start, places)

    monkeypatch.setattr(SharedFolder, "read", slow_read)
    engine = Engine(host(*keys), LARGE, pages=4)
    load = engine.kv.load(blocks, range(4))
    assert load.wait_layer(1) == 4 and engine.holds(blocks, range(4), [0, 1])
    eventually(lambda: len(held) >= 2)
    assert not load.done()
    may_go_on.set()
    assert load.wait() == 4 and engine.holds(blocks, range(4))


def test_a_read_that_was_given_up_cannot_spoil_the_next_remotes_bytes(host, shared, tmp_path, monkeypatch):
    remotes = [f"file://{tmp_path}/stuck", f"file://{shared}"]
    with host(remote=remotes) as store:
        Engine(store).save(keys := Engine(store).keys(4))
    is_over, stuck_places, read, ping = threading.Event(), [], SharedFolder.read, SharedFolder.ping

    def stuck_read(remote, names, start, places):
        if remote._root.name == "stuck":
            stuck_places.append(places)
            is_over.wait(60)
        sizes = read(remote, names, start, places)
        for view in stuck_places[0].views():
            view[:] = bytes(len(view))
        return sizes

    monkeypatch.setattr(SharedFolder, "read", stuck_read)
    monkeypatch.setattr(
        SharedFolder,
        "ping",
        lambda remote: is_over.wait(60) if stuck_places and remote._root.name == "stuck" else ping(remote),
    )
    engine = Engine(host(remote=remotes, network_timeout_s=0.3))
    assert engine.load(keys[:2]) == 2 and engine.load(keys) == 4
    is_over.set()

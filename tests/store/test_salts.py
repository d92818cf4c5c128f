"""Erasure of one salt."""

import pickle  # noqa: TID251 (engines send keys to their workers so)
import tarfile

import pytest

import ucm
from tests.support.cli import run_ucm, ucm_json
from tests.support.drafts import answer, knows, text
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import ROOT, eventually
from tests.support.models import tiny_model, tokens
from tests.support.rpc import Plain, blocks
from ucm.base.owners import UNKNOWN_OWNER, owner_in, owner_of
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree, erasure

ALICE, BOB = "alice-secret-salt", "bob-secret-salt"


def files_in(folder):
    return b"".join(path.name.encode() + path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_salt_goes_for_all_models_and_nothing_else_does(store):
    engines = Engine(store), Engine(store, spec_with(model="other"))
    for engine in engines:
        for salt in (ALICE, BOB, None):
            engine.save(engine.keys(4, salt))
    assert store.records(SPEC, ALICE).put("note", b"hers") and store.records(SPEC).put("note", b"anyone's")
    usage = store.usage(BOB)
    assert (usage.blocks, usage.ownerless_bytes) == (8, 0)
    assert usage.bytes_by_model == {"test": 4 * SPEC.block_bytes, "other": 4 * SPEC.block_bytes}

    assert store.clear(salt=ALICE) == 8 + 2
    assert [[engine.load(engine.keys(4, salt)) for salt in (ALICE, BOB, None)] for engine in engines] == [[0, 4, 4]] * 2
    assert store.records(SPEC, ALICE).get("note") is None and store.records(SPEC).get("note") == b"anyone's"
    assert store.clear("other", salt=BOB) == 4 == store.usage(BOB).blocks
    with pytest.raises(ucm.InvalidArgumentError, match="salt is empty"):
        store.clear(salt="")


def test_keys_keep_their_owner_through_cuts_parents_and_pickle():
    keys = SPEC.keys(range(64), ALICE)
    following = SPEC.keys(range(16), parent=keys[-1])
    adopted = SPEC.adopt_keys(["a", "b"], ALICE)
    for own in (keys[1:3], keys + following, tuple(following), pickle.loads(pickle.dumps(keys)), adopted):
        assert owner_in(own) == owner_of(ALICE) != owner_of(BOB)
    assert owner_in(keys + SPEC.keys(range(16), BOB)) == owner_in([bytes(key) for key in keys]) == UNKNOWN_OWNER


def test_blocks_whose_keys_lost_their_owner_go_with_any_salt_unless_they_were_saved_again(store):
    engine = Engine(store)
    for salt in (ALICE, BOB):
        engine.save([bytes(key) for key in engine.keys(4, salt)])
    assert store.usage(ALICE).ownerless_bytes == 8 * SPEC.block_bytes
    engine.save(engine.keys(4, BOB))
    assert store.clear(salt=ALICE) == 4
    assert [engine.load(engine.keys(4, salt)) for salt in (ALICE, BOB)] == [0, 4]


def test_an_owner_that_a_block_was_given_later_outlasts_a_restart(open_store):
    engine = Engine(store := open_store(disk_size="8MiB"))
    engine.save([bytes(key) for key in engine.keys(4, BOB)])
    engine.save(engine.keys(4, BOB))
    store.close()
    assert open_store(disk_size="8MiB").usage(BOB).blocks == 4


def test_a_save_in_flight_does_not_bring_the_salt_back(store):
    engine = Engine(store)
    saves = [engine.kv.begin_save(engine.keys(2, salt), [0, 1]) for salt in (ALICE, BOB)]
    for save in saves:
        for layer in range(SPEC.layers):
            save.save_layer(layer)
    store.clear(salt=ALICE)
    assert [save.commit().wait() for save in saves] == [0, 2]


def test_the_command_erases_a_restarted_daemons_files_and_never_writes_the_salt(start_daemon, connect):
    daemon = start_daemon(host_size="1MiB", disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    for salt in (ALICE, BOB):
        engine.save(engine.keys(8, salt))
    store.flush()
    assert ucm_json("stat", daemon.folder, "--salt", ALICE)["bytes_by_tier"].keys() == {"host", "disk"}
    daemon.kill()
    assert ucm_json("stat", daemon.folder, "--salt", ALICE)["kv_bytes"] == 8 * SPEC.block_bytes
    daemon.start()
    eventually(lambda: engine.load(engine.keys(4, ALICE)) == 4)

    flags = "clear", "--connect", daemon.address, "--yes", "--salt"
    assert "salt is empty" in run_ucm(*flags, "", status=2).stderr
    assert ucm_json(*flags, ALICE)["deleted_bytes"] == 8 * SPEC.block_bytes
    assert "Nothing is stored under that salt" in run_ucm(*flags, ALICE, status=1).stdout

    written = files_in(daemon.folder.parent)  # with the log
    assert ALICE.encode() not in written and BOB.encode() not in written
    for salt, is_there in ((ALICE, False), (BOB, True)):
        assert (engine.right_page(engine.keys(1, salt)[0], 0).numpy().tobytes() in written) == is_there
        assert engine.load(engine.keys(8, salt)) == 8 * is_there


def test_a_store_of_format_1_loses_what_may_be_the_salts(tmp_path):
    with tarfile.open(ROOT / "tests/formats/v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = next(tmp_path.rglob("ucm-store.id")).parent
    held_bytes = ucm_json("stat", folder)["kv_bytes"]
    assert ucm_json("clear", folder, "--salt", ALICE, status=1)["ownerless_bytes"] == held_bytes > 0
    assert ucm_json("stat", folder)["kv_bytes"] == 0


def test_a_tenant_erases_only_its_own_and_a_plain_client_names_owners(start_daemon, tmp_path):
    tokens_by_name = {name: f"the-token-of-{name}-0123" for name in "ab"}
    (tenants := tmp_path / "tenants.toml").write_text(
        "".join(f"[{n}]\ntoken='{t}'\n" for n, t in tokens_by_name.items())
    )
    daemon = start_daemon(host_size="1MiB", tenants_file=tenants)
    (request := blocks(3)).owner = owner_of(ALICE)
    a, b = (Plain(daemon, token) for token in tokens_by_name.values())
    assert a.put(request) == b.put(request) == 3
    assert a.status("Erase", pb.Owner(owner=request.owner, tenant="b")) == "PERMISSION_DENIED"
    assert a.status("Erase", pb.Owner()) == "INVALID_ARGUMENT"
    assert a.call("Erase", pb.Owner(owner=request.owner)).blocks == 3
    assert [each.call("Usage", pb.Owner(owner=request.owner)).blocks for each in (a, b)] == [0, 3]


def test_another_clients_gpu_pool_loses_only_that_salt(start_daemon, connect, gpu):
    daemon = start_daemon(host_size="1MiB")
    engine = Engine(store := connect(daemon, gpu_size="1MiB"), device=gpu.tensor_device)
    for salt in (ALICE, BOB):
        engine.save(engine.keys(4, salt))
    connect(daemon).clear(salt=ALICE)
    eventually(lambda: store.stats().tiers["gpu"].blocks == 4)
    assert [engine.load(engine.keys(4, salt)) for salt in (ALICE, BOB)] == [0, 4]


def test_all_that_a_runner_keeps_has_its_salt(open_store):
    runner = Runner(tiny_model(), store := open_store(host_size="16MiB"))
    document, question = tokens(320, 1), tokens(9, 2)
    features = [{}, {"reuse": ChunkReuse()}, {"compress": Compress("keydiff", ratio=0.5)}]
    for number, options in enumerate([*features, {"sparse": Sparse("gsa", budget_tokens=64, dense_layers=0)}]):
        before = store.stats().blocks
        runner.with_options(**options).generate([tokens(20, 10 + number), document, question], 20, salt=ALICE)
        assert store.usage(ALICE).blocks == store.stats().blocks > before


def test_drafts_go_from_other_processes_memories_and_from_their_files(start_daemon, connect, tmp_path):
    daemon, words = start_daemon(host_size="4MiB"), text(40)
    stored = PMRTree(path=tmp_path, tokenizer="t")
    trees = PMRTree(), PMRTree(path=tmp_path, tokenizer="t")  # the second has not read the files
    for salt in (ALICE, BOB):
        answer(trees[0], text(9, 1), words, salt)
        stored.add({"notes": words}, salt=salt)
    runners = [Runner(tiny_model(), connect(daemon), draft=tree) for tree in trees]

    connect(daemon).clear(salt=ALICE)
    eventually(lambda: not knows(trees[0], words, ALICE) and len(list(tmp_path.glob("*.draft"))) == 1)
    assert not knows(stored, words, ALICE) and all(knows(tree, words, BOB) for tree in (*trees, stored)) and runners

    stored.add({"notes": words}, salt=ALICE)
    Runner(tiny_model(), connect(daemon), draft=stored)  # it does not act on an erasure from before its time
    assert knows(stored, words, ALICE)


def test_the_command_finds_the_drafts_of_an_engine_that_has_stopped(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(erasure, "cache_home", lambda: tmp_path / "listed/ucm")
    listed = PMRTree(path=tmp_path / "a", tokenizer="t")
    monkeypatch.setattr(erasure, "cache_home", lambda: tmp_path / "elsewhere")
    trees = listed, PMRTree(path=tmp_path / "b", tokenizer="t")
    for tree in trees:
        for salt in (ALICE, BOB):
            tree.add({"notes": text(40)}, salt=salt)
    for mark in (tmp_path / "a").glob("*.owner"):  # as an earlier release left its files
        mark.unlink()
    flags = "--connect", start_daemon(host_size="1MiB").address, "--salt", ALICE, "--drafts", tmp_path / "b"
    assert ucm_json("clear", *flags, XDG_CACHE_HOME=str(tmp_path / "listed"))["deleted_draft_files"] == 2
    assert [[bool(tree.documents(salt=salt)) for salt in (ALICE, BOB)] for tree in trees] == [[False, True]] * 2

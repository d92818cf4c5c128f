"""Tenants, the bound, forgetting, and the file."""

import fcntl
import os
import random
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ucm
from tests.support.drafts import answer, begin, chain, knows, text
from ucm.base.keys import digest_of
from ucm.base.sizes import MIB
from ucm.speculation import PMRTree

A, B, C = text(60, 1), text(60, 2), text(60, 3)


@pytest.fixture
def reopen(folder):
    return lambda **options: PMRTree(**{"path": folder, "tokenizer": "words"} | options)


@pytest.fixture(params=["in memory", "on disk"])
def make(request, reopen):
    return PMRTree if request.param == "in memory" else reopen


def only_file(folder):
    (path,) = folder.glob("*.draft")
    return path


def held_bytes(tree):
    return sum(tenant.memory.held_bytes for tenant in tree._tenants._open.values())


def test_no_tenant_is_drafted_anothers_text(make):
    tree = make()
    tree.add({"secret": A}, salt="a")
    answer(tree, [1], B, salt="a")
    assert knows(tree, A, "a") and knows(tree, B, b"a")
    for salt in ("b", "A", None):
        assert not knows(tree, A, salt) and not knows(tree, B, salt) and not tree.documents(salt=salt)


def test_tokenizers_are_told_apart_by_their_vocabulary(reopen):
    def tokenizer(**vocabulary):
        return SimpleNamespace(get_vocab=lambda: vocabulary)

    reopen(tokenizer=tokenizer(a=0, b=1)).add({"manual": A})
    assert knows(reopen(tokenizer=tokenizer(b=1, a=0)), A)
    assert not knows(reopen(tokenizer=tokenizer(a=1, b=0)), A) and not knows(reopen(), A)


def test_a_restart_keeps_text_recency_and_rejections(reopen):
    tree = reopen()
    tree.add({"one": A, "two": A[:20] + B})
    for seed in range(10, 20):
        answer(tree, A[:20], text(5, seed))
    answer(tree, A[:30], A[30:45])

    draft = begin(tree, A[:20]).draft(32, 32, 0, True)

    assert len(draft) == 32 and begin(reopen(), A[:20]).draft(32, 32, 0, True) == draft
    assert reopen().documents() == {"one": 60, "two": 80}


def test_responses_make_way_and_those_in_use_stay(make, folder):
    tree = make(max_bytes=MIB)
    tree.add({"manual": C})
    answer(tree, [1], A)
    answer(tree, [1], B)
    for seed in range(10, 70):
        answer(tree, [1], text(2000, seed))
        begin(tree, A[:20]).commit(A[20:30])
        assert held_bytes(tree) <= tree.size_bytes <= MIB
    assert knows(tree, A) and knows(tree, C) and knows(tree, text(2000, 69))
    assert not knows(tree, B) and not knows(tree, text(2000, 10))
    assert sum(path.stat().st_size for path in folder.glob("*")) < MIB


def test_the_bound_holds_for_any_number_of_tenants(make):
    tree = make(max_bytes=MIB)
    tree.add({"manual": A})
    for number in range(40):
        answer(tree, [1], text(1500, number), salt=str(number))
        assert held_bytes(tree) <= tree.size_bytes <= MIB
    assert knows(tree, A) and knows(tree, text(1500, 39), "39")


def test_documents_that_do_not_fit_are_refused_together(make):
    (tree := make(max_bytes=MIB)).add({"first": A})
    with pytest.raises(ucm.InvalidArgumentError, match=r"need a max_bytes of 1\.\d+ MiB"):
        tree.add({"small": B, "large": text(40_000)})
    assert tree.documents() == {"first": 60}


def test_a_smaller_bound_leaves_the_documents_on_disk_alone(reopen, caplog):
    reopen().add({"large": text(40_000)})
    answer(small := reopen(max_bytes=MIB), [1], A)
    assert "need a max_bytes" in caplog.text and small.size_bytes <= MIB
    assert knows(reopen(), text(40_000))


def test_forgetting_takes_the_responses_that_quote_it_and_leaves_no_bytes(make, folder):
    tree = make()
    tree.add({"secret": A, "other": B})
    answer(tree, [1], text(10, 4) + A[10:40])
    answer(tree, [1], C)
    running = begin(tree, A[:20])
    running.commit(A[20:30])

    tree.forget("secret")

    assert not chain(running)
    running.commit(A[30:50])
    running.remember()
    assert not any(knows(tree, A[start:]) for start in range(40))
    assert knows(tree, B) and knows(tree, C) and tree.documents() == {"other": 60}
    stored = b"".join(path.read_bytes() for path in folder.glob("*"))
    assert b"secret" not in stored and not any(np.uint32(A[at : at + 2]).tobytes() in stored for at in range(58))
    tree.clear()
    assert not knows(tree, B) and not knows(tree, C)


def test_a_changed_document_replaces_its_old_text_and_an_unchanged_one_changes_nothing(make):
    (tree := make()).add({"manual": A})
    answer(tree, [1], A[:10] + C)
    tree.add({"manual": A})
    assert knows(tree, C)
    tree.add({"manual": B})
    assert knows(tree, B) and not knows(tree, A)


def test_processes_see_each_others_changes_and_bring_nothing_back(reopen):
    server, command = reopen(), reopen()
    answer(server, [1], C)
    command.add({"secret": A})
    assert knows(server, A) and knows(command, C)
    running = begin(server, A[:20])
    running.commit(A[20:])

    command.forget("secret")
    running.remember()
    answer(server, [1], B)

    for tree in (server, command, reopen()):
        assert knows(tree, B) and knows(tree, C) and not knows(tree, A[20:])


def test_threads_and_trees_share_one_folder(reopen, caplog):
    trees = [reopen(max_bytes=MIB), reopen(max_bytes=MIB)]

    def work(number):
        answer(trees[number % 2], [1], text(900, number))
        trees[number % 2].add({str(number): text(30, 100 + number)})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(48)))
    assert all(knows(reopen(), text(30, 100 + number)) for number in range(48)) and "set aside" not in caplog.text


def test_every_damaged_byte_is_reported_and_the_file_set_aside(reopen, folder, caplog):
    (tree := reopen()).add({"manual": A})
    answer(tree, A[:20], B)
    path, rng = only_file(folder), random.Random(0)
    sound = path.read_bytes()
    for at in range(0, len(sound), 3):
        caplog.clear()
        path.write_bytes(damaged := sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :])
        assert not knows(tree := reopen(), A)
        assert "set aside" in caplog.text and path.with_suffix(".damaged").read_bytes() == damaged
    answer(tree, [1], C)
    assert knows(reopen(), C)
    tree.clear()
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["another tenant", "format 2", "not a draft index"])
def test_a_foreign_file_is_set_aside(reopen, folder, caplog, kind):
    reopen().add({"manual": B})
    path = only_file(folder)
    if kind == "another tenant":
        reopen(path=folder / "other").add({"secret": A}, salt="a")
        shutil.copy(only_file(folder / "other"), path)
    else:
        path.write_bytes(path.read_bytes().replace(b"DRAFT\1", b"DRAFT\2") if kind == "format 2" else b"")
    assert not knows(tree := reopen(), A) and not knows(tree, B) and kind in caplog.text


def test_a_response_that_was_half_written_costs_only_itself(reopen, folder, caplog):
    (tree := reopen()).add({"manual": A})
    answer(tree, [1], B)
    os.truncate(path := only_file(folder), path.stat().st_size - 100)

    answer(reopen(), [1], C)

    assert caplog.text.count("ends within a record") == 1
    assert knows(tree := reopen(), A) and knows(tree, C) and not knows(tree, B)


def test_requests_go_on_when_the_folder_is_unusable_or_locked(reopen, folder, caplog):
    folder.write_text("a file")
    answer(tree := reopen(), [1], A)
    assert chain(begin(tree, A + A[:4])) == A[4:12] and caplog.text.count("goes on without its index") == 1
    with pytest.raises(ucm.FolderError, match="cannot use"):
        tree.add({"manual": A})

    folder.unlink()
    reopen().add({"manual": A})
    fcntl.flock(holder := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    assert not knows(tree, A) and "locked" in caplog.text
    os.close(holder)
    assert knows(tree, A)


def test_a_file_of_format_1_is_read(reopen, folder):
    """Written as docs/drafting.md says, and not with the code that reads it."""
    identity, edition = digest_of(b"drafts", digest_of(b"name", b"words"), b"tenant"), b"edition1"
    data = b"UCMDRAFT" + struct.pack("<I", 1) + identity + edition + b"some era"
    data += struct.pack("<I", zlib.crc32(data))
    note = struct.pack("<I", 1) + bytes(256)
    for kind, counts, body in (
        (2, (60, 6), struct.pack("<60I", *A) + note + b"manual"),
        (3, (1, 1), struct.pack("<IIIIf", 0, 2, 7, 12345, -1.5)),
        (1, (60, 0), struct.pack("<60I", *B) + note),
    ):
        frame = struct.pack("<IIII", kind, *counts, zlib.crc32(body))
        data += frame + struct.pack("<I", zlib.crc32(identity + edition + struct.pack("<Q", len(data)) + frame)) + body
    folder.mkdir()
    (folder / f"{identity.hex()[:32]}.draft").write_bytes(data)

    assert reopen().documents(salt="tenant") == {"manual": 60}
    assert knows(reopen(), A, "tenant") and knows(reopen(), B, "tenant")

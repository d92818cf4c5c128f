"""Half of the cases make the checksums right again, so that the checks behind them are reached."""

import gzip
import json
import struct
import zlib

import ucm
from tests.fuzz.mutations import cases, edge, mutated
from tests.support.drafts import VOCABULARY, answer, drafted_after, text
from tests.support.engine import Engine
from tests.support.faults import regions
from ucm.planner.traces.reader import read_trace
from ucm.speculation import PMRTree, records
from ucm.storage_backends.nvme import format as disk_format
from ucm.storage_backends.nvme.folder import INDEX_NAME


def resealed_header(rng, region):
    """The first segment's header with another layout or label, and entries that fit it."""
    layout = bytearray(region[disk_format._LAYOUT_AT : disk_format._LABEL_AT])
    count, label_bytes = struct.unpack("<II", layout[-8:])
    label, entries_at = region[disk_format._LABEL_AT :][:label_bytes], disk_format._LABEL_AT + label_bytes + 4
    if rng.random() < 0.5:
        struct.pack_into("<I", layout, len(layout) - 4 * rng.randint(2, 4), edge(rng))
    else:
        others = [b"[]", b"{}", b'{"model":"m","block_tokens":"x"}', b'{"model":1,"tenant":[]}', b"[" * 2000]
        label = rng.choice([mutated(rng, label), *others])
    struct.pack_into("<I", layout, len(layout) - 4, len(label))
    header = region[: disk_format._LAYOUT_AT] + (fixed := disk_format.with_crc(bytes(layout) + label))
    for at in range(entries_at, entries_at + count * disk_format.ENTRY_BYTES, disk_format.ENTRY_BYTES):
        entry = disk_format.with_crc(region[at : at + disk_format.ENTRY_BYTES - 4])
        header += entry[:-4] + bytes(own ^ other for own, other in zip(entry[-4:], fixed[-4:], strict=True))
    return header


def test_any_region_opens_and_gives_right_bytes_or_a_miss(open_store, folder):
    with open_store(disk_size="8MiB") as store:
        engine = Engine(store)
        keys = engine.keys(8)
        engine.save(keys[:4]), engine.save(keys)
    (path,) = regions(folder)
    whole, counts = path.read_bytes(), set()
    for rng in cases(20):
        start = resealed_header(rng, whole) if rng.random() < 0.5 else mutated(rng, whole[:512], keep_length=True)
        for left in [*regions(folder), folder / INDEX_NAME]:
            left.unlink(missing_ok=True)
        path.write_bytes(start + whole[len(start) :])
        with ucm.open(disk_path=folder, disk_size="8MiB", staging_size="1MiB") as store:
            engine = Engine(store)
            counts.add(engine.load(keys))
            store.stats(), store.check(), store.clear("test")
            assert engine.save(others := engine.keys(3, "other")) == engine.load(others) == 3
    assert {0, 8} <= counts


def resealed_records(rng, data):
    header = records.read_header(data, data[12:44])
    out, at = data[: records.HEADER_BYTES], records.HEADER_BYTES
    for record in records.unpack(data[at:], header, at, 0)[0]:
        packed = records.pack(record, header, 0)
        shape, body = packed[:12], packed[20:]
        shape = mutated(rng, shape, keep_length=True) if rng.random() < 0.1 else shape
        body = mutated(rng, body, keep_length=True) if rng.random() < 0.6 else body
        out += records._sealed(shape + struct.pack("<I", zlib.crc32(body)), records._seed(header, len(out))) + body
    return out


def test_any_draft_index_drafts_only_tokens_of_the_vocabulary(folder):
    document, reply = text(40, 1), text(30, 2)
    (tree := PMRTree(path=folder, tokenizer="words")).add({"notes": document})
    answer(tree, document[:10], document[10:20] + reply)
    (path,) = folder.glob("*.draft")
    whole, counts = path.read_bytes(), set()
    for rng in cases(200):
        path.write_bytes(resealed_records(rng, whole) if rng.random() < 0.5 else mutated(rng, whole))
        tree = PMRTree(path=folder, tokenizer="words")
        for known in (document, reply):
            drafted = drafted_after(tree, known[:10])
            assert all(0 <= token < VOCABULARY for token in drafted)
            counts.add(bool(drafted))
        answer(tree, reply[:5], reply[5:])
    assert counts == {False, True}


REQUEST = {"timestamp": 5, "input_length": 1000, "output_length": 9, "hash_ids": [1, 2]}
TURN = {"t": 1.5, "in": 130, "out": 3, "hash_ids": [1, 2]}
TRACES = (
    [REQUEST, REQUEST],
    [REQUEST | {"chat_id": 1, "parent_chat_id": -1, "input_length": 30}],
    [{"block_size": 64, "requests": [TURN, {"t": 2, "requests": [TURN]}]}],
)
ODD_VALUES = (None, True, -1, 0, 1e308, 2**64, 10**400, float("nan"), "", "7", "\ud800", [], {}, [[]], [None], [1e99])


def with_an_odd_value(rng, value):
    if not isinstance(value, list | dict) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value, place = value.copy(), rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    value[place] = with_an_odd_value(rng, value[place])
    return value


def test_any_trace_is_read_or_refused_with_its_name(tmp_path):
    path, outcomes = tmp_path / "trace.jsonl", set()
    for rng in cases(1500):
        is_json = rng.random() < 0.5
        lines = [with_an_odd_value(rng, each) if is_json else each for each in rng.choice(TRACES)]
        data = "\n".join(map(json.dumps, lines)).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        data = gzip.compress(data, mtime=0) if rng.random() < 0.2 else data
        path.write_bytes(data if is_json else mutated(rng, data))
        try:
            read_trace([str(path)])
            outcomes.add("read")
        except ucm.InvalidArgumentError as error:
            assert path.name in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}

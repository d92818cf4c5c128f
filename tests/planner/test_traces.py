import gzip
import json
import random
import re
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.planner.trace_files import json_lines, request, write_lines
from ucm import InvalidArgumentError
from ucm.planner.traces import WORKLOADS, generate, json_stream, read_trace
from ucm.planner.traces import trace as trace_module

RECORDS = [request(1000, [0, 1, 2], 1100), request(2500, [0, 1, 3, 4], 2048), request(4000, [5], 100)]
CLEAN = json_lines(RECORDS)


def listed(trace):
    return {name: np.asarray(value).tolist() for name, value in asdict(trace).items()}


def prompts(trace):
    return [part.tolist() for part in np.split(trace.ids, trace.starts[1:-1])]


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace([str(tmp_path / "trace")], **options)

    return from_content


def test_mooncake(read):
    trace = read(CLEAN)
    assert (trace.block_tokens, trace.distinct_blocks) == (512, 6)
    assert trace.arrival_s.tolist() == [0, 1.5, 3]
    assert trace.input_tokens.tolist() == [1100, 2048, 100] and trace.output_tokens.tolist() == [7, 7, 7]
    assert trace.full_blocks.tolist() == [2, 4, 0]
    assert prompts(trace)[0][:2] == prompts(trace)[1][:2] and set(trace.ids) == set(range(1, 7))


SAVED_OTHERWISE = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "no last line end": CLEAN.rstrip(),
    "joined files": "".join("\ufeff" + line for line in CLEAN.splitlines(keepends=True)),
    "numbers as text": re.sub(r"\d+", r'"\g<0>"', CLEAN),
    "numbers as floats": re.sub(r"\d+", r"\g<0>.0", CLEAN),
    "out of order": json_lines(RECORDS[::-1]),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "one array": json.dumps(RECORDS),
    "an array of lines": "[\n" + ",\n".join(CLEAN.splitlines()) + "\n]",
    "indented": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "a table": "Exported\n\nTimestamp;Input Length;Output Length;Hash IDs\n"
    + "".join('{timestamp};{input_length:,};7;"{hash_ids}"\n'.format(**record) for record in RECORDS),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_file_saved_otherwise_reads_the_same(read, form):
    assert listed(read(SAVED_OTHERWISE[form])) == listed(read(CLEAN))


@given(st.lists(st.lists(st.sampled_from([0, 1, 2**63, 2**64 - 1, -1, "af"]), min_size=1, max_size=5), min_size=1))
def test_two_blocks_have_one_id_exactly_if_their_prefixes_are_equal(tmp_path_factory, id_lists):
    path = write_lines(tmp_path_factory.mktemp("t") / "t", [request(0, ids) for ids in id_lists])
    trace = read_trace([path])
    prefixes = [tuple(ids[: depth + 1]) for ids in id_lists for depth in range(len(ids))]
    assert len(set(zip(prefixes, trace.ids, strict=True))) == len(set(prefixes)) == trace.distinct_blocks


def test_bailian_has_seconds_and_small_blocks(read):
    records = [request(0.5, [1, 2], 30, chat_id=1), request(61.5, [3, 2, 4], 48, chat_id=2, parent_chat_id=-1)]
    trace = read(json_lines(records))
    assert (trace.block_tokens, trace.duration_s, trace.distinct_blocks) == (16, 61, 5)
    assert trace.full_blocks.tolist() == [1, 3]


@pytest.mark.parametrize(("scope", "distinct_blocks"), [("local", 6), ("global", 3)])
def test_weka_ids_and_clocks_are_local(tmp_path, scope, distinct_blocks):
    agent = {"t": 10, "type": "subagent", "requests": [{"t": 2, "in": 70, "out": 1, "hash_ids": [9]}]}
    requests = [{"t": 0, "in": 130, "out": 5, "hash_ids": [1, 2]}, agent]
    for name, indent in (("a.json", None), ("b.json", 1)):
        conversation = {"block_size": 64, "hash_id_scope": scope, "requests": requests}
        (tmp_path / name).write_text(json.dumps(conversation, indent=indent))
    (tmp_path / "LICENSE").write_text("no trace")
    (tmp_path / "._a.json").write_bytes(b"\0\5\x16")
    trace = read_trace([str(tmp_path), str(tmp_path / "a.json")])
    assert trace.arrival_s.tolist() == [0, 0, 12, 12] and trace.full_blocks.tolist() == [2, 2, 1, 1]
    assert (trace.block_tokens, trace.distinct_blocks) == (64, distinct_blocks)


def test_both_clocks_of_a_sub_agent_give_one_trace(read):
    def conversation(times_s):
        inner = {"t": times_s[2], "requests": [{"t": times_s[3], "in": 64, "hash_ids": [4]}]}
        agent = {"t": 1000, "requests": [*({"t": time_s, "in": 64, "hash_ids": [9]} for time_s in times_s[:2]), inner]}
        return json.dumps({"block_size": 64, "requests": [{"t": 0, "in": 64, "hash_ids": [1]}, agent]})

    relative, absolute = read(conversation([1, 1500, 20, 2])), read(conversation([1001, 2500, 1020, 1022]))
    assert listed(relative) == listed(absolute) and absolute.arrival_s.tolist() == [0, 1001, 1022, 2500]


TIMES = {
    "seconds": [1_760_000_000, 1_760_000_001.5, "1760000003"],
    **{f"10^{n}": [(17_600_000_000 + tenths) * 10 ** (n - 1) for tenths in (0, 15, 30)] for n in (3, 6, 9)},
    "dates": ["2025-10-09T08:53:20Z", "2025-10-09 10:53:21.5000000+02:00", "2025/10/09 08:53:23 UTC"],
    "both": ["2025-10-09T08:53:20", 1_760_000_001_500, 1_760_000_003_000],
}


def with_times(times, name="timestamp"):
    untimed = [{key: value for key, value in record.items() if key != "timestamp"} for record in RECORDS]
    return json_lines(record | {name: time} for record, time in zip(untimed, times, strict=True))


@pytest.mark.parametrize("form", TIMES)
def test_unix_times_and_dates_tell_their_own_unit(read, form):
    assert listed(read(with_times(TIMES[form]))) == listed(read(CLEAN))


def test_a_unit_may_be_named_by_the_field_or_the_flag(read):
    assert listed(read(with_times([0, 1.5, 3], "arrival_s"))) == listed(read(CLEAN))
    assert listed(read(with_times([0, 1.5e9, 3e9]), time_unit="ns")) == listed(read(CLEAN))


@pytest.mark.parametrize("times", [[0, 1.5, 3], [0, 1.5e12, 3e12], [1.76e9, 0, 1.76e9]], ids=str)
def test_times_that_cannot_be_in_the_formats_unit_are_refused(read, times):
    with pytest.raises(InvalidArgumentError, match=r"/trace.*--time-unit"):
        read(with_times(times))


def test_times_that_may_not_be_in_the_formats_unit_bring_a_warning(read, caplog):
    assert read(with_times([0, 1, 3])).duration_s == 0.003 and "--time-unit" in caplog.text


def in_parts(time_s, tokens, system, passages, question):
    parts = {"sys_prompt": system, "passages_ids": passages, "history": [], "web_search": [], "user_input": [question]}
    return request(str(time_s), parts, tokens)


PIECE_TOKENS = {1: 300, 2: 100, 10: 500, 11: 200, 90: 20, 91: 40}
IN_PARTS = [
    in_parts(0, 920, [1, 2], [10], 90),
    in_parts(60, 1140, [1, 2], [10, 11], 91),
    in_parts(90, 1120, [1, 2], [11, 10], 90),
    in_parts(95, 440, [1, 2], [], 91),
]


def shared_blocks(trace):
    """How many each prompt has in common with the first."""
    first, *others = prompts(trace)
    return [len(set(first) & set(other)) for other in others]


def test_ids_grouped_by_part_take_their_lengths_from_the_files_beside_them(tmp_path, caplog):
    (tmp_path / "0_trace.jsonl").write_text("\n".join(json.dumps(each, sort_keys=True) for each in IN_PARTS))
    write_lines(tmp_path / "1_pieces.jsonl", [{"id": id, "token_length": n} for id, n in PIECE_TOKENS.items()])
    trace = read_trace([str(tmp_path)], block_tokens=10)
    assert trace.arrival_s.tolist() == [0, 60, 90, 95] and trace.full_blocks.tolist() == [92, 114, 112, 44]
    assert shared_blocks(trace) == [90, 40, 40] and not caplog.text


def test_the_lengths_of_pieces_are_fitted_where_no_file_states_them(read, caplog):
    dice = random.Random(0)
    lengths = {1: 900, 2: 300} | {id: dice.randrange(100, 500) for id in range(10, 60)}
    records = []
    for question in range(100, 600):
        lengths[question] = dice.randrange(10, 60)
        system, passages = [dice.choice([1, 2])], dice.sample(range(10, 60), dice.randrange(5))
        tokens = sum(lengths[id] for id in (*system, *passages, question))
        records.append(in_parts(question, tokens, system, passages, question))
    exact = read(json_lines([*records, *({"id": id, "token_length": tokens} for id, tokens in lengths.items())]))
    fitted = read(json_lines(records))
    assert fitted.input_tokens.tolist() == exact.input_tokens.tolist() and "estimated" in caplog.text
    assert fitted.distinct_blocks / len(fitted.ids) == pytest.approx(exact.distinct_blocks / len(exact.ids), abs=0.02)


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-02 10:00:00.5,400,40\n",
        "Timestamp\tModel\tRequest tokens\tResponse tokens\n5\tchat\t0\t0\n",
        json_lines([{"timestamp": 0, "input_length": 4000, "output_length": 5}]),
        json_lines([{"created": 1.76e9, "usage": {"prompt_tokens": 4000}}]),
        json_lines([request(0, [], 4000)]),
    ],
    ids=["azure", "tabs", "json", "usage", "no ids"],
)
def test_a_log_of_lengths_is_told_what_it_is_good_for(read, content):
    with pytest.raises(InvalidArgumentError, match=r"cannot give a hit rate.*ucm size.*--workload.*trace_file"):
        read(content)


def test_a_block_size_that_is_not_stated_is_told_by_the_lengths(read, caplog):
    assert read(json_lines([request(0, list(range(10)), 1250)])).block_tokens == 128
    odd = json_lines([request(0, list(range(10)), 1000)])
    assert read(odd, block_tokens=100).block_tokens == 100 and not caplog.text
    assert read(odd).full_blocks.tolist() == [10] and "--block-tokens" in caplog.text


def test_only_a_recording_may_be_cut_off(read, caplog):
    recording = json_lines([request(1.7e12 + step, [2**64 - 1, 5], 40, block_size=16) for step in range(3)])
    assert read(recording[:-9]).full_blocks.tolist() == [2, 2] and "cut off" in caplog.text
    with pytest.raises(InvalidArgumentError, match="line 3: not valid JSON"):
        read(CLEAN[:-9])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"timestamp": 0, "hash_ids": [1,\n' + CLEAN, "line 1: not valid JSON"),
        (CLEAN + "\noops\n", "line 5: not valid JSON"),
        ('\n[\n\n {"timestamp": 0},\n oops\n]', "line 5: not valid JSON"),
        (CLEAN + "[" * 100_000 + "\n", "line 4: values are nested too deeply"),
        (CLEAN + "17\n", "line 4: a request must be a JSON object"),
        (json.dumps([*RECORDS, {"timestamp": 1}]), "line 1, item 4: hash_ids is missing"),
        (json_lines([request(float("nan"), [1])]), "line 1: timestamp must be"),
        (json_lines([request(0, [1], -4)]), "line 1: input_length must be"),
        (json_lines([request(0, [1, None])]), "line 1: hash_ids must hold"),
        (json_lines([request(0, [1.8e19])]), "line 1: hash_ids must hold"),
        (json_lines([request(0, [1], block_size=size) for size in (16, 32)]), "line 2: blocks of 32 tokens"),
        ('{"requests": [{"t": 0, "requests": [{"t": 1}]}]}', "request 1.1: hash_ids is missing"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "gzip data is damaged"),
        ("", "has no requests$"),
        ('{"timestamp": null, "hash_ids": [1]}', "timestamp is missing; the fields here are hash_ids"),
        ("\nstarting up\n" + CLEAN, "line 2: not valid JSON, nor a table"),
        ('timestamp,hash_ids\n0,"1\n2"\n01/02/2024,3\n', "line 4: timestamp must be"),
        ("timestamp,input_length,hash_ids\nms,tokens,\n0,512,1\n", "line 2: hash_ids is missing"),
        ("timestamp,hash_ids\n0,1,2\n", "line 2: not valid CSV"),
        (json_lines([request(0, {"system": [1]}, 0)]), "need input_length"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_line_is_named(read, content, message):
    with pytest.raises(InvalidArgumentError, match=f"/trace.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("module", "limit", "content"),
    [
        (json_stream, "MAX_LINE_BYTES", CLEAN),
        (json_stream, "MAX_DOCUMENT_BYTES", SAVED_OTHERWISE["indented"]),
        (trace_module, "MAX_BLOCK_IDS", CLEAN),
    ],
    ids=["line", "document", "ids"],
)
def test_limits_are_stated(read, monkeypatch, module, limit, content):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(InvalidArgumentError, match=r" 5 (B|block ids)"):
        read(content)


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_BLOCK_IDS"])
@pytest.mark.parametrize(("name", "opened"), [("trace.jsonl", open), ("trace.jsonl.gz", gzip.open)])
def test_a_file_past_a_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, limit, name, opened):
    with opened(tmp_path / name, "wt") as file:
        file.write("{broken\n" + CLEAN * 100)
    monkeypatch.setattr(trace_module, limit, 100)
    with pytest.raises(InvalidArgumentError, match="a trace may have"):
        read_trace([str(tmp_path / name)])


def test_a_workload_past_the_limit_is_refused_before_it_is_made():
    with pytest.raises(InvalidArgumentError, match="would have about"):
        generate("agent", 10_000_000)


@pytest.mark.parametrize("kind", WORKLOADS)
def test_a_workload_follows_its_seed(kind):
    trace = generate(kind, 200, seed=1)
    assert trace.requests == 200 and (np.diff(trace.arrival_s) >= 0).all()
    assert (trace.full_blocks == trace.input_tokens // trace.block_tokens).all()
    assert listed(trace) == listed(generate(kind, 200, seed=1)) != listed(generate(kind, 200, seed=2))


def test_agents_reuse_most_and_retrieval_least():
    traces = [generate(kind, 1000) for kind in ("rag", "chat", "agent")]
    rag, chat, agent = (1 - trace.distinct_blocks / len(trace.ids) for trace in traces)
    assert 0.1 < rag < chat < agent < 1
    assert generate("rag", 1000, requests_per_s=50).duration_s == pytest.approx(20, rel=0.15)

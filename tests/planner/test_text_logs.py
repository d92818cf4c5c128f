"""Logs of requests with their text, read with a tokenizer that makes a token of each byte."""

import csv
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.planner.test_traces import listed, shared_blocks
from tests.planner.trace_files import SMALL_MODEL, invoke, write_lines
from ucm import InvalidArgumentError
from ucm.planner.traces import read_trace

TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'narrator' %}{{ raise_exception('no such role') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SECRET = "Swordfish"
SYSTEM = {"role": "system", "content": f"The password is {SECRET}. " * 8}
QUESTION, ANSWER = {"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "I cannot say."}
CHATS = [[SYSTEM, QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION], [QUESTION, ANSWER, QUESTION]]
START_S = 1_760_000_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    by_bytes = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=by_bytes, bos_token="<s>", chat_template=TEMPLATE).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(SMALL_MODEL))
    return folder


@pytest.fixture
def read(tmp_path, model):
    def from_records(records, **options):
        timed = [{"timestamp": START_S + number} | record for number, record in enumerate(records)]
        return read_trace([write_lines(tmp_path / "log.jsonl", timed)], **{"tokenizer": str(model)} | options)

    return from_records


def rendered_length(chat):
    return 1 + len("".join(f"[{each['role']}]{each['content']}" for each in chat) + "[assistant]")


def test_messages_go_through_the_chat_template(read):
    trace = read([{"messages": chat, "usage": {"completion_tokens": 13}} for chat in CHATS])
    assert trace.input_tokens.tolist() == list(map(rendered_length, CHATS)) and trace.block_tokens == 16
    assert shared_blocks(trace) == [rendered_length(CHATS[0]) // 16, 0]
    assert trace.output_tokens.tolist() == [13] * 3 and trace.arrival_s.tolist() == [0, 1, 2]


def in_parts(chat):
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]


WRAPPED = {
    "a batch": lambda chat: {"custom_id": "a", "body": {"messages": chat}, "output": ANSWER["content"]},
    "as strings": lambda chat: {
        "request": json.dumps({"messages": chat}),
        "response": json.dumps({"choices": [{"message": ANSWER}]}),
    },
    "parts": lambda chat: {"messages": in_parts(chat), "response": {"body": {"usage": {"output_tokens": 13}}}},
    "responses": lambda chat: {"input": chat, "max_tokens": 13, "ignore_eos": True},
    "a developer": lambda chat: {
        "messages": [each | {"role": each["role"].replace("system", "developer")} for each in chat],
        "output_length": 13,
    },
    "its own template": lambda chat: {
        "messages": chat,
        "chat_template_kwargs": {"chat_template": "other"},
        "output_length": 13,
    },
}


@pytest.mark.parametrize("form", WRAPPED)
def test_a_request_logged_otherwise_reads_the_same(read, form):
    plain = read([{"messages": chat, "output_length": 13} for chat in CHATS])
    assert listed(read(list(map(WRAPPED[form], CHATS)))) == listed(plain)


def test_a_table_of_prompts_reads_as_json_lines_do(read, tmp_path, model):
    texts = ['One, "two",\n\nthree. ' * count for count in (3, 5)]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Time", "Prompt"], *([START_S + n, text] for n, text in enumerate(texts))])
    trace = read_trace([str(tmp_path / "log.csv")], tokenizer=str(model))
    assert listed(trace) == listed(read([{"prompt": text} for text in texts]))
    assert trace.input_tokens.tolist() == [1 + len(text) for text in texts]


def test_token_ids_need_no_tokenizer(read):
    tokens = list(range(40))
    trace = read([{"prompt_token_ids": tokens}, {"prompt": [tokens[:35], [1, 0, *tokens[2:]]]}], tokenizer=None)
    assert trace.input_tokens.tolist() == [40, 35, 40] and shared_blocks(trace) == [2, 0]


def test_salts_tools_and_pictures_part_prompts(read, caplog):
    def with_picture(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}, *CHATS[0]]

    others = [{"cache_salt": "a"}, {"tools": [{"type": "function"}]}]
    assert shared_blocks(read([{"messages": CHATS[0]} | other for other in [{}, *others]])) == [0, 0]
    trace = read([{"messages": with_picture(url)} for url in "aab"])
    assert shared_blocks(trace) == [trace.full_blocks[0], 0] and caplog.text.count("pictures") == 1


def test_a_tool_calls_arguments_reach_the_template_as_an_object(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    expected = rendered_length([QUESTION, {"role": "assistant", "content": "Oslo"}])
    assert read([{"messages": [QUESTION, call]}]).input_tokens.tolist() == [expected]


def test_masked_prompts_are_noticed(read, caplog):
    read([{"prompt": "x" * 99, "usage": {"prompt_tokens": 100}}])
    assert not caplog.text
    read([{"prompt": "redacted " * 3 + "\ud83d", "usage": {"prompt_tokens": 4000}}])
    assert "the log says 4000" in caplog.text


def test_a_log_with_no_times_needs_a_pace(tmp_path):
    path = write_lines(tmp_path / "log.jsonl", [{"prompt": list(range(20))}] * 3)
    with pytest.raises(InvalidArgumentError, match=r"line 1: timestamp is missing.*--requests-per-s"):
        read_trace([path])
    assert read_trace([path], requests_per_s=4).arrival_s.tolist() == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"prompt": SECRET}, {"tokenizer": None}, "needs a tokenizer; give --tokenizer"),
        ({"prompt": SECRET, "timestamp": 250}, {}, "ambiguous; give --time-unit"),
        ({"prompt": SECRET}, {"requests_per_s": 1}, "log with no times"),
        ({"messages": SECRET}, {}, "messages must be a list"),
        ({"messages": [{"role": "narrator", "content": SECRET}]}, {}, "no such role"),
        ({"question": SECRET}, {}, "the fields here are timestamp, question"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_line_and_quotes_no_prompt(read, record, options, message):
    with pytest.raises(InvalidArgumentError, match=f"log.jsonl, line 1: .*{message}") as raised:
        read([record], **options)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_config_alone_is_no_tokenizer(read, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODEL | {"model_type": model_type}))
    with pytest.raises(InvalidArgumentError, match=r"no tokenizer.*--tokenizer"):
        read([{"prompt": SECRET}], tokenizer=str(tmp_path / "config.json"))


def test_the_model_brings_its_tokenizer_and_no_text_reaches_the_report(tmp_path, model):
    records = [{"timestamp": 90 * n, "messages": CHATS[n % 3], "user": SECRET, "output": SECRET} for n in range(6)]
    flags = [write_lines(tmp_path / "log.jsonl", records), "--model", model / "config.json", "--time-unit", "s"]
    page = tmp_path / "report.html"
    printed = [invoke("plan", *flags, "--report-file", page).output, invoke("simulate", *flags, "--json").stdout]
    assert json.loads(printed[1])["trace"]["duration_s"] == 450
    assert not any(SECRET in text for text in [*printed, page.read_text()])

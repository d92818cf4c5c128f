"""`ucm explain`, and the files of prompts that it shares with `ucm warm --server`."""

import json

import pytest
from click.testing import CliRunner

import ucm
from tests.support.models import SMOL, tiny_model
from ucm.cli.main import ucm as command
from ucm.cli.requests import read_requests
from ucm.connectors.hf import Runner
from ucm.connectors.models import load_tokenizer, prompt_tokens

RULES = "Answer in one short sentence, and never guess. " * 8


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A closed store, in which a float32 model has read one chat."""
    home, tokenizer = tmp_path_factory.mktemp("explain"), load_tokenizer(SMOL)
    model = tiny_model(vocab_size=len(tokenizer))
    model.config.name_or_path = SMOL
    with ucm.open(disk_path=home / "store", disk_size="32MiB") as store:
        Runner(model, store).generate(prompt_tokens(tokenizer, f"{RULES}It is Monday. {RULES}", True), 1, salt="a")
    return home


def explain(site, *arguments):
    done = CliRunner().invoke(command, ["explain", "--disk-path", str(site / "store"), *map(str, arguments)])
    if done.exception and not isinstance(done.exception, SystemExit):
        raise done.exception
    return json.loads(done.stdout) if "--json" in arguments else done.output


def chat_file(path, text, **fields):
    path.write_text(json.dumps({"messages": [{"role": "user", "content": text}], **fields}, indent=2))
    return path


def test_a_prompt_hits_up_to_where_it_differs(site):
    (report,) = explain(site, f"{RULES}It is Friday. {RULES}", "--salt", "a", "--json")["prompts"]
    assert [span["tier"] or span["cause"] for span in report["spans"]] == ["disk", "never_seen", "too_short"]
    assert report["hit_tokens"] == 96 and report["spans"][-1]["stop"] == report["tokens"]
    assert explain(site, f"{RULES}It is Friday.", "--json")["prompts"][0]["hit_tokens"] == 0


def test_two_requests_show_where_they_part_and_never_their_salts(site):
    monday = chat_file(site / "a.json", f"{RULES}It is Monday.\x1b[2J", cache_salt="a")
    friday = chat_file(site / "b.json", [{"type": "text", "text": f"{RULES}It is Friday."}], cache_salt="other-secret")
    comparison = explain(site, monday, friday, "--json")["comparison"]
    assert comparison["shared_text"].endswith("It is") and comparison["differences"].keys() == {"cache_salt"}
    assert (comparison["first_text"][:7], comparison["second_text"][:7]) == (" Monday", " Friday")
    shown = explain(site, monday, friday)
    assert "hit: disk" in shown and " Friday." in shown and "other-secret" not in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["missing.json"], "cannot read missing.json"), (["hello", "--model", "other"], "for the model 'other'")],
)
def test_a_wrong_file_or_model_is_named(site, arguments, cause):
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        explain(site, *arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_of_prompts_read_alike_however_they_were_saved(tmp_path, encoding):
    requests = [{"prompt": "Grüß dich\u2028"}, {"messages": [{"role": "user", "content": "b"}]}]
    lines = [json.dumps(request, ensure_ascii=False) for request in requests]
    batch = [json.dumps({"custom_id": "1", "body": request}) for request in requests]
    for text in ("\r\n\r\n".join(lines), "\n".join(batch) + "\n", json.dumps(requests, indent=2)):
        (path := tmp_path / "prompts.txt").write_bytes(text.encode(encoding))
        assert read_requests(path) == requests
    path.write_bytes("[1] is a note\r\n\r\n{braces} too\r\n".encode(encoding))
    assert read_requests(path) == [{"text": "[1] is a note"}, {"text": "{braces} too"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": \n', "line 2: not JSON"),
        ('{"prompt": "a"}\n{"input": "b"}', "line 2: a request needs"),
        ('[{"messages": "a"}]', "item 1: `messages` must be a list"),
        ('{"prompt": "a", "cache_salt": 7}', "`cache_salt` must be text"),
        ("[" * 100_000, "nested too deeply"),
        (" \n", "is empty"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, text, cause):
    (path := tmp_path / "prompts.jsonl").write_text(text)
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        read_requests(path)

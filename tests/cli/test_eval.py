import json
import math
import random
from xml.etree import ElementTree

import pytest
import torch
import transformers
from click.testing import CliRunner

from tests.support.models import SMOL, tiny_model
from ucm import InvalidArgumentError
from ucm.cli.evaluate import evaluate
from ucm.cli.main import ucm
from ucm.evaluate import dialogs, run
from ucm.evaluate.cases import Passage, Question, Reading
from ucm.evaluate.contenders import compressing
from ucm.evaluate.data_file import read_cases
from ucm.evaluate.intervals import proportion, ratio
from ucm.evaluate.judge import verdict
from ucm.evaluate.look_alikes import documents_case
from ucm.evaluate.needle import needle_case
from ucm.evaluate.prompts import Encoder
from ucm.evaluate.summary import Tally, adapted_at_turn

TOKEN_BYTES = 2 * 3 * 2 * 16 * 4  # of the tiny model


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def model(tokenizer):
    return tiny_model(vocab_size=len(tokenizer))


@pytest.fixture
def ucm_eval(monkeypatch, model, tokenizer):
    """Runs the command in this process, on a tiny random model."""
    monkeypatch.setattr("ucm.connectors.models.load_model", lambda *_: model)
    monkeypatch.setattr("ucm.connectors.models.load_tokenizer", lambda _: tokenizer)

    def invoked(*arguments, status=0):
        done = CliRunner().invoke(evaluate, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.output

    return invoked


@pytest.fixture
def data(tmp_path):
    def written(*records):
        (path := tmp_path / "cases.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return path

    return written


def test_a_real_model_answers_a_users_questions(data):
    questions = [
        {"question": "What is the vault's code?", "answer": 7319, "answer_prefix": "The vault's code is"},
        {"question": "What is the vault's code?", "answer": "731", "answer_prefix": "The vault's code is"},
    ]
    path = data({"context": "The vault's code is 7319. The door is green.", "questions": questions})
    done = CliRunner().invoke(ucm, ["eval", "needle", "--data", str(path), "--max-new-tokens", "7", "--json"])
    report = json.loads(done.stdout)
    assert report["settings"][0]["cases"][0]["scores"] == [1, 0]


def test_compression_holds_fewer_bytes_and_is_plotted(ucm_eval, tmp_path):
    settings = ["--compress", "keydiff", "--compress", "int8", "--ratios", "0,75%"]
    sizes = ["--cases", 2, "--context-tokens", 300]
    report = ucm_eval("needle", *settings, *sizes, "--plot", plot := tmp_path / "plot.svg", "--json")
    control, untouched, quarter, int8 = report["settings"]
    assert report["questions"] == 8 and quarter["query_agnostic"] and control["query_agnostic"] is None
    assert control["kv_bytes"] == pytest.approx(report["mean_prompt_tokens"] * TOKEN_BYTES, rel=0.01)
    assert [case["replies"] for case in untouched["cases"]] == [case["replies"] for case in control["cases"]]
    assert 0.25 < quarter["bytes_share_of_control"] < 0.4 and 0.25 < int8["bytes_share_of_control"] < 0.6
    points = [title.text for title in ElementTree.parse(plot).findall(".//{*}circle/{*}title") if ": " in title.text]
    assert len(points) == 4


def test_sparse_attention_captures_more_as_it_keeps_more(ucm_eval, tmp_path):
    settings = ["--sparse", "gsa,dense_below=0,dense_layers=0", "--keeps", "0.25,0.5", "--sparse", "mean,keep=1"]
    sizes = ["--cases", 1, "--context-tokens", 400]
    report = ucm_eval("needle", *settings, *sizes, "--plot", plot := tmp_path / "plot.svg", "--json")
    control, quarter, half, whole = report["settings"]
    assert quarter["kv_bytes"] < half["kv_bytes"] < whole["kv_bytes"] == control["kv_bytes"]
    assert 0 < quarter["measures"]["captured_attention"] < half["measures"]["captured_attention"] < 1
    assert whole["cases"][0]["replies"] == control["cases"][0]["replies"] and "Captured attention" in plot.read_text()


def test_chunk_reuse_is_set_against_a_full_prefill(ucm_eval, tmp_path):
    settings = ["--reuse", "adaptive", "--reuse", "rotation", "--recomputes", "0.3,1", "--max-new-tokens", 2]
    report = ucm_eval(
        "documents", *settings, "--cases", 2, "--context-tokens", 400, "--plot", plot := tmp_path / "plot.svg", "--json"
    )
    control, some, whole, none = (each["measures"] for each in report["settings"])
    assert none["computed_share"] < some["computed_share"] < 0.95 < whole["computed_share"] <= 1
    assert min(none["divergence"], some["divergence"]) > 100 * abs(whole["divergence"]) and control["divergence"] == 0
    assert list(report["settings"][0]["kinds"]) == ["look-alike", "two-documents"]
    assert "Right answers against First token" in plot.read_text() and "KV held" not in plot.read_text()


@pytest.mark.parametrize(("seed", "style"), [(0, "generated"), (1, "generated"), (2, "reference")])
def test_each_answer_of_a_pair_is_in_another_document(seed, style):
    case = documents_case(random.Random(seed), "two-documents", 200, lambda text: len(text.split()), style)
    for question in case.questions:
        first, second = (
            [f"is {answer}." in text for text in case.documents].index(True) for answer in question.answers
        )
        assert first != second and verdict(question, " and ".join(question.answers), has_ended=True)
        assert verdict(question, question.answers[0], has_ended=True) is False


def test_perplexity_is_that_of_transformers(ucm_eval, data, model, tokenizer):
    ids = tokenizer.encode(text := "The tide turns twice a day, and the boats in the harbor swing round with it.")
    sizes = ["--context-tokens", 6, "--scored-tokens", len(ids) - 7]
    report = ucm_eval("perplexity", "--data", data({"text": text}), *sizes, "--json")
    with torch.no_grad():
        loss = model(torch.tensor([ids]), labels=torch.tensor([[-100] * 7 + ids[7:]])).loss
    assert report["settings"][0]["quality"]["value"] == pytest.approx(math.exp(loss), rel=1e-3)


def test_the_built_in_passages_fill_their_windows(ucm_eval):
    report = ucm_eval("perplexity", "--cases", 5, "--context-tokens", 100, "--scored-tokens", 20, "--json")
    quality = report["settings"][0]["quality"]
    assert report["scored_tokens"] == 100 and quality["low"] < quality["value"] < quality["high"]


def test_a_capped_dialog_is_reported_by_turn(ucm_eval):
    sizes = ["--cases", 2, "--turns", 4, "--kind", "shift", "--kind", "return"]
    control, capped = ucm_eval("dialog", "--compress", "h2o,max_tokens=128", *sizes, "--json")["settings"]
    assert capped["kv_bytes"] < control["kv_bytes"] / 2
    assert {kind: list(figures["by_turns_since_shift"]) for kind, figures in capped["kinds"].items()} == {
        "shift": ["3", "4"],
        "return": ["1", "2"],
    }


def test_names_stay_text(ucm_eval, data, tmp_path):
    turn = {"user": "Hello.", "assistant": "Hi.", "shift": True, "question": "Who?", "answer": "nobody"}
    path = data({"kind": "<script>[red]\x1b", "turns": [turn]})
    shown = ucm_eval("dialog", "--data", path, "--max-new-tokens", 1, "--plot", page := tmp_path / "page.html")
    assert "<script>[red]\\x1b" in shown and "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()


def test_an_interrupted_run_reports_its_finished_cases(ucm_eval, monkeypatch):
    real, calls = run.measure, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(run, "measure", interrupted)
    assert ucm_eval("needle", "--context-tokens", 50, "--json", status=130)["cases"] == 2


@pytest.mark.parametrize("template", [True, False])
def test_questions_share_their_context_and_come_last(tokenizer, monkeypatch, template):
    if not template:
        monkeypatch.setattr(tokenizer, "chat_template", None)
    case = needle_case(random.Random(0), 1100, lambda text: len(tokenizer.tokenize(text)))
    probes = Encoder(tokenizer, 1, 1, 8192).trial(case).probes
    assert len(probes) == 4 and 1100 <= len(probes[0].parts[0]) < 1180
    for probe in probes:
        context, question = map(tokenizer.decode, probe.parts)
        assert probe.parts[0] == probes[0].parts[0] and context.count(probe.question.answers[0]) == 1
        assert question.startswith(probe.question.text) and question.endswith(probe.question.answer_prefix)


@pytest.mark.parametrize("kind", dialogs.KINDS)
def test_a_dialog_asks_for_what_was_said_well_before(tokenizer, kind):
    probes = Encoder(tokenizer, 1, 1, 8192).trial(dialogs.dialog_case(random.Random(1), kind, 8)).probes
    for probe in probes:
        history = tokenizer.decode([token for part in probe.parts[:-1] for token in part]).lower()
        assert f"{probe.question.answer_prefix} {probe.question.answers[0]}".lower() in history
        assert probe.tokens_back > 128 and probe.tokens > 700
        assert probe.parts[:-1] == probes[-1].parts[: len(probe.parts) - 1]


@pytest.mark.parametrize("kind", dialogs.KINDS)
@pytest.mark.parametrize("turns", [dialogs.MIN_TURNS, dialogs.MAX_TURNS])
def test_every_dialog_has_questions(kind, turns):
    made = [dialogs.dialog_case(random.Random(seed), kind, turns) for seed in range(20)]
    assert all(len(each.turns) == 2 * turns and any(turn.questions for turn in each.turns) for each in made)


@pytest.mark.parametrize(
    ("answer", "leads", "reply", "has_ended", "expected"),
    [
        ("4821", True, " 48", False, None),
        ("4821", True, " 49", False, False),
        ("4821", True, " 4821", False, None),
        ("4821", True, " 4821", True, True),
        ("4821", True, " **4,821*", False, True),
        ("4821", True, " 48210", False, False),
        ("New York", False, "It is in new  york.", False, True),
        ("Oslo", False, "Not in Bergen.", False, None),
        ("3", False, "About 3.", False, None),
        ("3", False, "About 3.5", True, False),
        ("北京", False, "首都是北京市", True, True),
    ],
)
def test_a_reply_is_judged_as_soon_as_it_is_decided(answer, leads, reply, has_ended, expected):
    assert verdict(Question("?", (answer,), answer_leads=leads), reply, has_ended) is expected


def test_intervals_cover_the_truth_when_questions_fail_together():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        chances = [rng.choice([0.4, 1.0]) for _ in range(25)]
        estimate = proportion([sum(rng.random() < chance for _ in range(8)) for chance in chances], [8] * 25)
        covered += estimate.low <= 0.7 <= estimate.high
    assert 930 <= covered <= 980
    assert proportion([4] * 25, [4] * 25).low < 0.9 and proportion([1, 2], [4, 4]).low is None


def test_a_mean_has_students_interval():
    assert ratio([1, 2, 3, 4, 5], [1] * 5).high == pytest.approx(3 + 2.776 * math.sqrt(0.5), rel=0.01)


@pytest.mark.parametrize(("rights", "turn"), [([0, 5, 9, 9], 2), ([9, 1, 9, 9], 3), ([9, 9, 9, 1], None)])
def test_a_setting_has_adapted_once_it_stays_near_the_control(rights, turn):
    own = {number: Tally(right, 10) for number, right in enumerate(rights, 1)}
    assert adapted_at_turn(own, dict.fromkeys(own, Tally(10, 10)), 0.5) == turn


def test_ratios_multiply_only_settings_that_leave_the_ratio_open():
    fixed = ["snapkv,ratio=0.5", "h2o,max_tokens=256", "int8", "document-qa"]
    swept = compressing(["keydiff", *fixed], [0.25, 0.75])
    assert [each.runner_options["compress"].ratio for each in swept[:2]] == [0.25, 0.75]
    assert swept[0].family == swept[1].family and swept[2:] == compressing(fixed, [])
    with pytest.raises(InvalidArgumentError, match="--ratios needs"):
        compressing(fixed, [0.5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_data_is_read_however_it_was_saved(tmp_path, encoding):
    line = '{"context": ["Zoë\u2028", "b"], "question": "c", "answer": [1.50, "d"], "text": "é", "id": 7}'
    (path := tmp_path / "cases").write_bytes(f"\r\n{line}\r\n\r\n".encode(encoding))
    assert read_cases(path, "needle") == {f"{path}, line 2": Reading(("Zoë", "b"), (Question("c", ("1.50", "d")),))}
    assert list(read_cases(path, "perplexity").values()) == [Passage("é")]


@pytest.mark.parametrize(
    ("task", "line", "cause"),
    [
        ("needle", '{"context": "a",', "not JSON at column"),
        ("needle", "[]", "the line must be an object"),
        ("needle", "[" * 100_000, "values are nested too deeply"),
        ("needle", '{"context": "a", "question": "b"}', '"answer" is missing'),
        ("needle", '{"context": [], "question": "b", "answer": "c"}', '"context" must be text'),
        ("needle", '{"context": "a", "question": "b", "answer": "?"}', '"answer" must hold a letter'),
        ("perplexity", '{"text": "\\ud800"}', '"text" holds a NUL or half'),
        ("perplexity", '{"text": "Short."}', "the text has 2 tokens"),
        ("dialog", '{"turns": [{"user": "a"}]}', 'turn 1: "assistant" is missing'),
        ("dialog", '{"turns": [{"user": "a", "assistant": "b"}]}', '"turns" must hold a turn with'),
        ("needle", json.dumps({"context": "a " * 3000, "question": "b", "answer": "c"}), "it needs 3,0"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_line_is_named(ucm_eval, tmp_path, task, line, cause):
    (path := tmp_path / "cases.jsonl").write_text(f"\n{line}")
    with pytest.raises(InvalidArgumentError, match=f"cases.jsonl, line 2: {cause}"):
        ucm_eval(task, "--data", path)


@pytest.mark.parametrize("task", ["needle", "dialog"])
def test_a_context_far_past_the_models_positions_is_refused_unread(ucm_eval, data, tokenizer, monkeypatch, task):
    text, asked = "many words " * 200_000, {"question": "b", "answer": "c"}
    turn = {"user": text, "assistant": "a", "questions": [asked]}
    lengths, tokenize = [], type(tokenizer)._encode_plus

    def counting(self, text, **options):
        lengths.append(len(text))
        return tokenize(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "_encode_plus", counting)
    with pytest.raises(InvalidArgumentError, match="line 1: it needs over"):
        ucm_eval(task, "--data", data({"context": text, **asked} if task == "needle" else {"turns": [turn]}))
    assert 0 < sum(lengths) < len(text) / 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--plot", "plot.png"], "must end in .html or .svg"),
        (["--plot", "/no/such/folder/plot.svg"], "not a folder that can be written"),
        (["--turns", 5], "--turns does not apply to needle"),
    ],
)
def test_wrong_flags_are_refused(ucm_eval, arguments, cause):
    assert cause in ucm_eval("needle", *arguments, status=2)

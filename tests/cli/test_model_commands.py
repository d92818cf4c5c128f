import re

import huggingface_hub
import pytest
from click.testing import CliRunner

from tests.support.cli import run_ucm, ucm_json
from tests.support.faults import ROOT, run_python
from tests.support.models import SMOL, tiny_model
from ucm.cli.generate import generate
from ucm.cli.warm import warm
from ucm.connectors.models import load_tokenizer


@pytest.fixture(autouse=True)
def own_cache_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # it would move with the other
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_second_generate_reuses_the_first_however_the_file_was_saved(tmp_path):
    text = "The vault's code is 7319.\n" + "Nothing else in this note matters much.\n" * 8
    (context := tmp_path / "note.txt").write_text(text)
    arguments = ["generate", "--context", context, "--max-new-tokens", 12]
    first = ucm_json(*arguments, "What is the code?")
    context.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    second = run_ucm(*arguments, "-", stdin="What is the code?")
    assert first["reused_tokens"] == 0 and second.stdout == first["text"] + "\n"
    reused, _, total = second.stderr.rpartition("[")[2].split()[:3]
    assert int(total) - 16 <= int(reused) < int(total) == first["prompt_tokens"]
    assert ucm_json("stat")["blocks"] >= int(reused) // 16


def test_a_compressed_context_serves_another_question_in_another_process(tmp_path):
    (context := tmp_path / "note.txt").write_text("The vault's code is 7319. " + "Nothing else matters much. " * 20)
    (settings := tmp_path / "compress.toml").write_text('["*SmolLM2*"]\npreset = "document-qa"')
    arguments = ["generate", "--context", context, "--max-new-tokens", 12, "--compress"]
    first = ucm_json(*arguments, "document-qa", "Does anything matter?")
    second = ucm_json(*arguments, settings, "What is the vault's code?")
    assert first["reused_tokens"] == 0 and second["reused_tokens"] > 120 and "7319" in second["text"]
    assert second["kv_bytes"] < 0.3 * second["prompt_tokens"] * 30 * 3 * 128 * 4


def test_sparse_attention_answers_with_half_of_the_kv(tmp_path):
    filler = "Nothing else matters much. " * 60
    (context := tmp_path / "note.txt").write_text(f"{filler}The vault's code is 7319. {filler}")
    answer = ucm_json(
        "generate", "--context", context, "--max-new-tokens", 12, "--sparse", "gsa", "--raw", "The vault's code is"
    )
    assert "7319" in answer["text"] and answer["sparse"]["fetched_bytes"] > 0
    assert answer["kv_bytes"] < 0.5 * answer["prompt_tokens"] * 30 * 3 * 128 * 4


def test_warmed_documents_are_reused_in_any_order_however_they_were_saved(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (vault := folder / "vault.txt").write_text("The vault's code is 7319.\n" + "Nothing else matters much.\n" * 20)
    (ferry := folder / "ferry.md").write_text("The ferry leaves at noon. " + "The sea is calm today. " * 20)
    (folder / "short.txt").write_text("Too short.")
    assert (stored := ucm_json("warm", folder))["documents"] == stored["stored_documents"] == 2
    too_small = ["--host-size", "64MiB", "--disk-size", "4MiB", "--disk-path", tmp_path / "small"]
    assert "too small" in run_ucm("warm", folder, *too_small, status=1).stderr
    vault.write_bytes(vault.read_text().replace("\n", "\r\n").encode("utf-16"))
    contexts = ["--context", vault, "--context", ferry, "--max-new-tokens", 12]
    answer = ucm_json("generate", *contexts, "--reuse", "adaptive", "What is the vault's code?")
    assert "7319" in answer["text"] and answer["reuse"]["chunk_tokens"] == stored["computed_tokens"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--reuse", "epic,recompute=0.5"], "takes no recompute"),
        (["--compress", "kvzip,ratio=2"], "from 0 to below 1"),
        (["--sparse", "gsa,keep=2"], "at most 1"),
        (["--context", "missing.txt"], "cannot read missing.txt"),
        (["--context", "/dev/null"], "is empty"),
        (["--model", "/no/such/model"], "cannot load the model"),
        (["--host-size", "lots"], "host_size must be"),
        (["--disk-path", "somewhere"], "needs --disk-size"),
    ],
)
def test_generate_names_what_is_wrong(arguments, cause):
    assert cause in run_ucm("generate", "Hello", *arguments, status=2).stderr


def test_a_text_far_past_the_models_positions_is_never_tokenized_whole(tmp_path, monkeypatch, caplog):
    tiny_model(vocab_size=49152).save_pretrained(model := tmp_path / "model")
    tokenizer, characters = load_tokenizer(SMOL), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **named: characters.append(len(text)) or encode(text, **named)
    )
    monkeypatch.setattr("ucm.connectors.models.load_tokenizer", lambda _: tokenizer)
    (text := tmp_path / "long.txt").write_text("Nothing else matters much. " * 400_000)
    tier = ["--disk-size", "8MiB", "--disk-path", str(tmp_path / "store")]
    for command, arguments in [(generate, ["Why?", "--context", text]), (warm, [text])]:
        result = CliRunner().invoke(command, [*map(str, arguments), "--model", str(model), *tier])
        assert result.exit_code == 2 and re.search("over 4,?096 tokens", result.output + caplog.text)
    assert sum(characters) < 100_000


def test_the_demo_hits_and_cleans_up(tmp_path):
    report = ucm_json("demo", "--context-tokens", 128)
    reused = {source: [each["reused_tokens"] for each in answers] for source, answers in report["answers"].items()}
    assert report["answers_equal"] and reused["cold"] == [0] * 3 and min(reused["host"] + reused["disk"]) >= 128
    assert not list((tmp_path / "ucm").iterdir())


def test_bench_measures_every_part_and_cleans_up(tmp_path):
    tiny_model(vocab_size=49152, max_position_embeddings=8192).save_pretrained(model := tmp_path / "model")
    load_tokenizer(SMOL).save_pretrained(model)
    sizes = ["--size", "16MiB", "--rounds", 1, "--context-tokens", 64]
    report = ucm_json("bench", *sizes, "--model", model, "--disk-path", drive := tmp_path / "drive")
    assert len(report["figures"]) == 44 and all(figure["value"] > 0 for figure in report["figures"])
    limited = [each for each in report["figures"] if each["baseline_name"] == "stated limit"]
    assert [each["meets_target"] for each in limited if each["unit"] in ("B", "MiB")] == [True, True]  # Not the times.
    assert list(report["skipped"]) == ["gpu"] and not list(drive.iterdir())


@pytest.mark.parametrize(("example", "says"), [("engine.py", "loaded 4 of 4"), ("chat.py", "reused 0 of")])
def test_the_examples_run(example, says):
    assert says in run_python("import runpy; runpy.run_path(sys.argv[1])", ROOT / "examples" / example)

"""`ucm draft` and `ucm generate --draft`."""

import json
import os

import huggingface_hub.constants
import pytest
from click.testing import CliRunner

import ucm
from tests.support.models import SMOL, tiny_model
from ucm.cli.documents import read_documents
from ucm.cli.draft import draft
from ucm.cli.generate import generate
from ucm.connectors.models import load_tokenizer

TEXT = "The tide turns at noon.\nBoats leave the harbor soon after, café or no café."


@pytest.fixture(autouse=True)
def own_cache_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def notes(tmp_path):
    (notes := tmp_path / "notes" / "more").mkdir(parents=True)
    (notes / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    (notes.parent / "marked.md").write_text(TEXT + "\n", "utf-8-sig")
    return notes.parent


def ucm_draft(*arguments):
    done = CliRunner().invoke(draft, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)["documents"] if done.exit_code == 0 else done.stderr


def test_a_folder_gives_its_text_however_it_was_saved(notes, caplog):
    (notes / "picture.png").write_bytes(b"\x89PNG\0")
    (notes / "empty.txt").write_text("\n")
    (notes / ".hidden").write_text("no")
    os.mkfifo(notes / "pipe")

    documents = list(read_documents([notes, notes / "marked.md"]))

    assert documents == [(notes / "marked.md", TEXT), (notes / "more" / "windows.txt", TEXT)]
    assert "picture.png, line 1: not UTF-8" in caplog.text and "empty.txt is empty" in caplog.text
    for name, hint in (("picture.png", "not UTF-8"), ("empty.txt", "is empty"), ("typo", "does not exist")):
        with pytest.raises(ucm.InvalidArgumentError, match=hint):
            list(read_documents([notes, notes / name]))


def test_documents_are_added_listed_and_forgotten(notes, monkeypatch):
    monkeypatch.chdir(notes)
    added = ucm_draft("add", ".", "--salt", "a")
    assert list(added) == [str(notes / "marked.md"), str(notes / "more" / "windows.txt")]
    assert "not indexed" in ucm_draft("forget", "more")

    (notes / "more" / "windows.txt").unlink()
    forgotten = ucm_draft("forget", "more", "--salt", "a")

    assert forgotten | ucm_draft("forget", "--all", "--salt", "a") == added and len(forgotten) == 1
    assert ucm_draft("list", "--salt", "a") == {}


def test_generate_keeps_its_answers_beside_the_documents_and_drafts_from_them(notes, tmp_path):
    tiny_model(vocab_size=49152, hidden_size=16).save_pretrained(model := tmp_path / "model")
    load_tokenizer(SMOL).save_pretrained(model)
    ucm_draft("add", notes, "--model", model)
    arguments = [f"--model={model}", "--max-new-tokens=24", "--host-size=32MiB", "--json", "--draft"]

    first, second = (
        json.loads(CliRunner().invoke(generate, arguments + setting, catch_exceptions=False).stdout)
        for setting in (["Hello."], ["chain,adaptive=false", "Hello."])
    )

    assert second["tokens"] == first["tokens"] and second["draft"]["passes"] < first["draft"]["passes"] / 2
    assert len(list((tmp_path / "cache" / "ucm" / "drafts").iterdir())) == 1

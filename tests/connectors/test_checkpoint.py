import pytest

import ucm
from ucm.connectors import checkpoint


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "_LEAST_REMEMBERED_BYTES", 4)
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors", "README.md", "tokenizer_config.json"):
        (folder / name).write_text("first")
    return folder


@pytest.mark.parametrize(
    ("name", "matters"),
    [("config.json", True), ("model.safetensors", True), ("README.md", False), ("tokenizer_config.json", False)],
)
def test_only_what_the_model_computes_with_is_hashed(model, name, matters):
    before = checkpoint.digest_of_model(str(model))
    (model / "new").write_text("other")
    (model / "new").replace(model / name)
    assert (checkpoint.digest_of_model(str(model)) != before) == matters


def test_a_large_file_is_read_once_and_a_damaged_memo_is_ignored(model, monkeypatch):
    digest = checkpoint.digest_of_model(str(model))
    with monkeypatch.context() as patched:
        patched.delattr("hashlib.file_digest")
        assert checkpoint.digest_of_model(str(model)) == digest
    for memo in (model.parent / "cache/ucm/hashes").iterdir():
        memo.write_bytes(b"\xff")
    assert checkpoint.digest_of_model(str(model)) == digest


def test_weights_that_cannot_be_found_need_a_name(model):
    (model / "model.safetensors").unlink()
    for name in (str(model), "nobody/nothing", "s3://bucket/model"):
        with pytest.raises(ucm.InvalidArgumentError, match="the option `weights`"):
            checkpoint.digest_of_model(name)

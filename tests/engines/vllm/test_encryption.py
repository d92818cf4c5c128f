"""An engine that is given a key, and starts its own daemon."""

import contextlib

import pytest

import ucm
from tests.engines.vllm.engine import BLOCK
from tests.support.faults import eventually
from tests.support.models import tokens
from ucm.base.settings import read_settings
from ucm.daemon.client.connect import join_or_start
from ucm.storage_backends.nvme.survey import survey


def test_a_prompt_hits_on_an_encrypted_disk_after_a_restart(start, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(home := tmp_path_factory.mktemp("e"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    (home / "key").write_text("7c" * 32)
    disk = {"disk_path": str(home / "store"), "disk_size": "64MiB"}
    options, prompt = disk | {"host_size": "16MiB", "encryption_key_file": "key"}, tokens(5 * BLOCK + 1)

    def has_daemon_ended():
        with contextlib.suppress(ucm.FolderError), ucm.open(**disk, encryption_key_file="key"):
            return True

    answer, hit = start(options=options).ask(prompt)
    assert hit == 0
    start(), eventually(has_daemon_ended)
    assert survey(home / "store", lambda _: None).key_ids
    engine = start(options=options)
    assert engine.ask(prompt) == (answer, 5 * BLOCK)
    assert engine.runtime.stats().counters["promoted_blocks"] == 5
    start(), eventually(has_daemon_ended)
    with pytest.raises(ucm.UCMError, match="set encryption_key_file"):
        join_or_start(read_settings(disk))

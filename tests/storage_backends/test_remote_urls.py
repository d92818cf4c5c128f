"""A remote's password shows nowhere, however its URL is mistyped."""

import logging
import traceback

import pytest

import ucm
from tests.support import servers
from tests.support.engine import Engine
from ucm.storage_backends.remote import open_remote, reason_of, without_secrets

PARTS = ("4711", "hunter", "zqxjv")


@pytest.fixture(autouse=True)
def test_keys(monkeypatch):
    for name, value in servers.S3_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("mark", [*"/#?@:[]& ", "\N{ACCOUNT OF}", "?a=", "@[", "://"])
@pytest.mark.parametrize(
    "form",
    [
        "valkey://localhost:{}@127.0.0.1:{}",
        "rediss+cluster://:{}@127.0.0.1:{}",
        "valkey:/localhost:{}@127.0.0.1:{}",
        "valkey//localhost:{}@127.0.0.1:{}",
        "localhost:{}@127.0.0.1:{}",
        "valkye://localhost:{}@127.0.0.1:{}",
        "valkey://127.0.0.1:{1}?password={0}",
        "valkey://127.0.0.1:{1}?pasword={0}",
        "valkey:127.0.0.1:{1}?db=0&password={0}",
        "s3://key:{}@bucket?endpoint=http://127.0.0.1:{}",
        "s3://bucket?endpoint=http://localhost:{}@127.0.0.1:{}",
        "file://user:{}@host/{}",
    ],
)
def test_no_part_of_a_password_is_shown(form, mark):
    url = form.format(mark.join(PARTS), 1)
    try:
        open_remote(url, 1, 1).close()
        shown = without_secrets(url)
    except ucm.InvalidArgumentError as error:
        assert error.__context__ is None
        shown = "".join(traceback.format_exception_only(error))
    assert not any(part in shown for part in PARTS), shown


@pytest.mark.parametrize("form", ["valkey://:{}@127.0.0.1:{}/0", "redis://127.0.0.1:{1}/0?password={0}"])
def test_a_password_works_and_a_wrong_one_is_not_logged(form, tmp_path, open_store, caplog):
    caplog.set_level(logging.DEBUG)
    node = servers.valkey_node(tmp_path / "node")
    try:
        node.client.config_set("requirepass", "hunter/@zqxjv")
        right, wrong = (open_store(remote=form.format(each, node.port)) for each in ("hunter%2F@zqxjv", "zqxjv@hunter"))
        Engine(right).save(keys := Engine(right).keys(4)), right.flush()
        assert right.stats().counters["remote_bytes_written"] and Engine(wrong).load(keys) == 0
        shown = f"{wrong.stats().io_paths} {caplog.text}"
        assert f"://127.0.0.1:{node.port}/0 is skipped" in shown and "hunter" not in shown and "zqxjv" not in shown
    finally:
        node.kill()


def test_a_url_of_the_wrong_type_is_not_quoted():
    with pytest.raises(ucm.InvalidArgumentError, match=r"^remote must be text$"):
        ucm.open(remote=b"valkey://:hunter@127.0.0.1")


def test_a_server_that_echoes_a_command_is_not_quoted():
    assert reason_of(OSError("unknown command 'AUTH', with args beginning with: 'hunter'")) == "unknown command 'AUTH'"

"""Permissions and keys, on a small server that answers as Amazon's reference says."""

import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

import ucm
from tests.support import servers
from tests.support.engine import Engine
from tests.support.faults import eventually
from ucm.storage_backends.remote import open_remote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        bucket, parts = self.server, urlsplit(self.path)
        key, body = parts.path.removeprefix("/bucket").lstrip("/"), self.rfile.read(self.length())
        needs = {"PUT": "PutObject", "DELETE": "DeleteObject"}.get(self.command, "GetObject" if key else "ListBucket")
        if re.search(r"Credential=(\w+)", self.headers["Authorization"])[1] != bucket.key:
            self.refuse(*bucket.for_a_wrong_key)
        elif needs in bucket.denied:
            self.refuse(403, "AccessDenied")
        elif needs == "ListBucket":
            self.list_one(parse_qs(parts.query))
        elif needs == "PutObject":
            bucket.objects[key] = body
            self.answer(200)
        elif needs == "DeleteObject":
            del bucket.objects[key]
            self.answer(200)
        elif key in bucket.objects:
            self.answer(200, bucket.objects[key])
        elif bucket.denied & {"ListBucket", "ListBucket outside the prefix"}:
            self.refuse(403, "AccessDenied")
        else:
            self.refuse(404, "NoSuchKey")

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def length(self):
        return int(self.headers.get("Content-Length", 0))

    def list_one(self, query):
        prefix, after = query["prefix"][0], query.get("continuation-token", [""])[0]
        keys = sorted(key for key in self.server.objects if key.startswith(prefix) and key > after)
        page = f"<IsTruncated>{str(len(keys) > 1).lower()}</IsTruncated>"
        for key in keys[:1]:
            page += f"<Contents><Key>{key}</Key></Contents><NextContinuationToken>{key}</NextContinuationToken>"
        self.answer(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())

    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    for name, value in servers.S3_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.key, server.denied, server.objects, server.for_a_wrong_key = (
            "test",
            set(),
            {},
            (403, "InvalidAccessKeyId"),
        )
        server.url = f"s3://bucket/kv?endpoint=http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(bucket):
    with contextlib.closing(open_remote(bucket.url, 30, 60)) as remote:
        remote.put(["a"], [memoryview(b"1")])
        yield remote


def test_a_store_says_that_it_may_not_list_and_goes_on_once_it_may(bucket, open_store):
    bucket.denied = {"ListBucket"}
    engine = Engine(store := open_store(remote=bucket.url, network_timeout_s=30))
    assert engine.kv.lookup(engine.keys(1)) == 0
    assert "s3:ListBucket" in store.stats().io_paths["s3://bucket/kv"]
    bucket.denied = set()
    eventually(lambda: store.stats().io_paths["s3://bucket/kv"] == "in use")


@pytest.mark.parametrize(
    ("permission", "call"),
    [
        ("GetObject", lambda remote: remote.contains(["a"])),
        ("GetObject", lambda remote: servers.value_of(remote, "a")),
        ("PutObject", lambda remote: remote.put(["b"], [memoryview(b"2")])),
        ("DeleteObject", lambda remote: remote.clear("")),
        ("ListBucket", lambda remote: remote.clear("")),
    ],
)
def test_each_missing_permission_is_named(bucket, remote, permission, call):
    bucket.denied = {permission}
    with pytest.raises(PermissionError, match=f"s3:{permission}"):
        call(remote)


def test_leave_to_list_the_prefix_is_enough(bucket, remote):
    bucket.denied = {"ListBucket outside the prefix"}
    assert remote.contains(["a", "b"]) == [True, False] and [servers.value_of(remote, name) for name in "ab"] == [
        b"1",
        None,
    ]
    remote.put(["b", "c"], [memoryview(b"2")] * 2)
    assert remote.clear("") == 3 and not bucket.objects


@pytest.mark.parametrize("refusal", [(403, "InvalidAccessKeyId"), (400, "ExpiredToken")])
def test_new_keys_in_a_variable_cost_no_call(bucket, remote, monkeypatch, refusal):
    bucket.key, bucket.for_a_wrong_key = "rotated", refusal
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "rotated")
    assert remote.contains(["a"] * 8) == [True] * 8


@pytest.mark.parametrize("at_first", ["", "[default]\naws_access_key_id=old\naws_secret_access_key=x"])
def test_keys_that_reach_the_file_later_bring_the_remote_back(bucket, open_store, monkeypatch, tmp_path, at_first):
    with open_store(remote=bucket.url) as store:
        Engine(store).save(keys := Engine(store).keys(2))
    (file := tmp_path / "credentials").write_text(at_first)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    engine = Engine(store := open_store(remote=bucket.url, network_timeout_s=30))
    assert engine.kv.lookup(keys) == 0 and "skipped" in store.stats().io_paths["s3://bucket/kv"]
    file.write_text("[default]\naws_access_key_id=test\naws_secret_access_key=y")
    eventually(lambda: engine.load(keys) == 2)


def test_an_unknown_profile_is_a_wrong_setting(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(ucm.InvalidArgumentError, match="absent"):
        ucm.open(remote=bucket.url)

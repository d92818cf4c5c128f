"""Who may connect, and what tenants can do to each other."""

import socket
import threading

import grpc
import pytest

import ucm
from tests.support.cli import run_ucm
from tests.support.engine import SPEC, Engine
from tests.support.faults import eventually
from tests.support.rpc import Plain, blocks, content, make_certificate
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import Wire
from ucm.store.source import Wanted

TOKENS = {name: f"the-token-of-{name}-0123" for name in ("a", "b", "ops")}


@pytest.fixture
def tenants_file(tmp_path):
    extras = {"a": "quota = '256KiB'", "b": "quota = '256KiB'", "ops": "admin = true"}
    (path := tmp_path / "tenants.toml").write_text(
        "".join(f"[{name}]\ntoken = '{token}'\n{extras[name]}\n" for name, token in TOKENS.items())
    )
    return path


@pytest.fixture
def daemon(start_daemon, tenants_file):
    return start_daemon(host_size="512KiB", tenants_file=tenants_file)


@pytest.fixture
def authority(tmp_path):
    return make_certificate(tmp_path, "authority")


@pytest.fixture
def start_with_tls(start_daemon, tmp_path, authority):
    cert, key = make_certificate(tmp_path, "daemon", authority)
    return lambda **more: start_daemon(
        listen="127.0.0.1:0", host_size="8MiB", tls_cert_file=cert, tls_key_file=key, **more
    )


def test_the_default_is_a_socket_that_only_its_owner_can_use(start_daemon, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home := tmp_path_factory.mktemp("r")))
    assert start_daemon(listen=" ", host_size="1MiB").address == f"unix://{home}/ucm/ucm.sock"
    assert all(path.stat().st_mode & 0o077 == 0 for path in home.rglob("*"))
    ucm.connect().close()


@pytest.mark.parametrize("given", ["nothing", "tokens", "tls"])
def test_an_open_address_needs_tls_and_a_way_to_know_callers(given, tenants_file, authority):
    flags = {
        "tokens": ["--tenants-file", tenants_file],
        "tls": ["--tls-cert-file", authority[0], "--tls-key-file", authority[1]],
    }
    refused = run_ucm("serve", "--listen", "0.0.0.0:0", "--host-size", "1MiB", *flags.get(given, []), status=2)
    assert "needs TLS" in refused.stderr


@pytest.mark.parametrize("token", [None, "not-the-token-of-anyone"])
def test_every_call_needs_a_token(daemon, token):
    for method in pb.DESCRIPTOR.services_by_name["Store"].methods_by_name:
        assert Plain(daemon, token).status(method, iter([]) if method == "Put" else None) == "UNAUTHENTICATED"
    with pytest.raises(ucm.DaemonError, match="token"):
        ucm.connect(daemon.address, token=token)
    hello, connected = Plain(daemon, TOKENS["a"]).call("Hello"), socket.socket(socket.AF_UNIX)
    connected.connect(hello.local_socket)
    wire = Wire(connected, lambda silent_s: silent_s < 10)
    wire.send(fast.Call(greet=fast.Greeting(token=token, instance=hello.instance)))
    assert wire.receive(fast.Answer).code == grpc.StatusCode.UNAUTHENTICATED.value[0]
    wire.close()


def test_tenants_cannot_read_probe_overwrite_or_delete_each_others_blocks(daemon):
    one, other, admin = (Plain(daemon, token) for token in TOKENS.values())
    events = other.call("Watch")
    next(events)
    one.put(blocks(4))
    pin = one.call("Pin", pb.PinRequest(blocks=blocks(4), ttl_s=60)).pin
    assert other.call("Lookup", blocks(4)).blocks == other.call("Stats").blocks == 0 and other.get(blocks(4)) == b""
    assert not other.call("Stats").counters
    assert other.put(blocks(2), bytes(6000)) == 2 and len(next(events).blocks.keys) == 2 * 32
    assert other.call("Delete", blocks(4)).blocks + other.call("Clear", pb.ClearRequest()).blocks == 2
    assert other.status("Clear", pb.ClearRequest(tenant="a")) == other.status("Check") == "PERMISSION_DENIED"
    assert other.status("Unpin", pb.UnpinRequest(pin=pin)) == "NOT_FOUND"
    assert one.get(blocks(4)) == content(blocks(4))
    assert admin.call("Clear", pb.ClearRequest(tenant="a")).blocks == 4
    events.cancel()


def test_a_clear_takes_every_tenant_only_for_an_administrator(daemon, connect):
    stores = [connect(daemon, token=token) for token in TOKENS.values()]
    engines = [Engine(store) for store in stores]
    keys = engines[0].keys(2)
    for engine in engines:
        engine.save(keys)
    stores[0].clear()
    assert [engine.load(keys) for engine in engines] == [0, 2, 2]
    stores[2].clear(SPEC.model)
    assert [engine.load(keys) for engine in engines] == [0, 0, 0]


@pytest.mark.parametrize("transport", ["auto", "stream"])
@pytest.mark.parametrize("tiers", [{"host_size": "512KiB"}, {"disk_size": "2MiB"}], ids=str)
def test_a_tenant_over_its_quota_evicts_only_its_own(start_daemon, tenants_file, connect, tiers, transport):
    daemon = start_daemon(tenants_file=tenants_file, **tiers)
    quiet = Engine(connect(daemon, token=TOKENS["a"], transport=transport))
    noisy = Engine(store := connect(daemon, token=TOKENS["b"], transport=transport))
    quiet.save(keys := quiet.keys(16))
    assert [noisy.save(noisy.keys(6, salt)) for salt in range(40)] == [6] * 40
    assert [noisy.load(noisy.keys(6, salt)) for salt in (36, 37, 38, 39)] == [0, 4, 6, 6]
    assert noisy.save(noisy.keys(40)) == 16 and store.stats().tiers["quota"].used_bytes == 16 * SPEC.block_bytes
    assert quiet.load(keys) == 16


def test_tls_with_a_token_covers_the_bulk_socket_too(start_with_tls, tenants_file, connect, authority):
    daemon = start_with_tls(tenants_file=tenants_file)
    engine = Engine(store := connect(daemon, token=TOKENS["ops"], tls_ca_file=authority[0], transport="stream"))
    assert engine.save(engine.keys(60)) == engine.load(engine.keys(60)) == 60
    assert "over TLS" in store.stats().io_paths[daemon.address]
    with pytest.raises(ucm.DaemonError):
        ucm.connect(daemon.address, token=TOKENS["ops"])
    hello = Plain(daemon, TOKENS["a"], grpc.ssl_channel_credentials(authority[0].read_bytes())).call("Hello")
    wire = Wire(socket.create_connection(("127.0.0.1", hello.bulk_port)), lambda silent_s: silent_s < 10)
    wire.send(fast.Call(greet=fast.Greeting(token=TOKENS["a"], instance=hello.instance)))
    with pytest.raises((ConnectionError, ucm.daemon.protocol.messages.RefusalError)):
        wire.receive(fast.Answer)
    wire.close()


def test_a_client_certificate_names_a_tenant(start_with_tls, connect, authority, tmp_path):
    daemon = start_with_tls(tls_ca_file=authority[0])

    def connect_as(name, signed_by):
        cert, key = make_certificate(tmp_path, name, signed_by)
        return connect(daemon, tls_ca_file=authority[0], tls_cert_file=cert, tls_key_file=key)

    Engine(connect_as("a", authority)).save(keys := SPEC.keys(range(64)))
    assert [Engine(connect_as(name, authority)).load(keys) for name in "ab"] == [4, 0]
    with pytest.raises(ucm.DaemonError):
        connect_as("a", signed_by=None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\ntoken = 'short'", "16 to 512"),
        ("[a]\nquote = 1", "did you mean 'quota'"),
        ("[a]\nadmin = 'no'", "true or false"),
        ("token = 1", "must be a [table]"),
        (f"[a]\ntoken = '{'x' * 20}'\n[b]\ntoken = '{'x' * 20}'", "token of another"),
    ],
)
def test_a_bad_tenants_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "tenants.toml").write_text(text)
    assert cause in run_ucm("serve", "--host-size", "1MiB", "--tenants-file", path, status=2).stderr


@pytest.mark.parametrize(("token", "status"), [(None, "UNAUTHENTICATED"), (TOKENS["a"], "RESOURCE_EXHAUSTED")])
def test_calls_that_never_send_their_message_lock_nobody_out(daemon, token, status):
    go_on, calls = threading.Event(), []
    start = Plain(daemon).channel.stream_unary("/ucm.v1.Store/Lookup")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    for _ in range(65):
        calls.append(start.future((b"" for _ in "1" if go_on.wait(30)), metadata=metadata))
    eventually(lambda: any(call.done() for call in calls))
    assert next(call for call in calls if call.done()).code().name == status
    assert Plain(daemon, TOKENS["b"]).status("Stats") == "OK"
    go_on.set()


def test_tiny_blocks_count_for_what_they_take(daemon):
    tiny = pb.Family(namespace=bytes(32), layers=1, page_bytes=1, model="tiny")
    assert Plain(daemon, TOKENS["a"]).put(blocks(40_000, family=tiny)) == 128


def test_deleted_blocks_count_while_they_are_read(daemon, connect):
    engine = Engine(store := connect(daemon, token=TOKENS["a"]))
    engine.save(keys := engine.keys(16))
    lease = store.runtime.sources[-1].lease(
        Wanted(engine.kv._parts(keys, range(16), True)[0], 0, range(4), 0, True, False)
    )
    engine.kv.delete(keys)
    save = engine.kv.save(engine.keys(16, "new"), range(16))
    with pytest.raises(TimeoutError):
        save.wait(0.3)
    lease.end(0)
    assert save.wait() == 16

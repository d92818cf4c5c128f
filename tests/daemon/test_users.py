"""A daemon with no tenants serves only its own user. The second user is a real one, so most of these need root."""

import contextlib
import os
import socket
import subprocess

import grpc
import pytest

import ucm
from tests.support.engine import Engine
from tests.support.rpc import Plain, blocks, content, make_certificate
from tests.support.servers import program
from ucm.daemon.protocol import loopback
from ucm.daemon.protocol.address import MAX_SOCKET_PATH_BYTES, parse_address, socket_name
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.wire import Wire

OTHER_USER = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@contextlib.contextmanager
def as_other_user():
    os.seteuid(OTHER_USER)
    try:
        yield
    finally:
        os.seteuid(0)


def grpcurl(daemon, method, user=None, flags=("-plaintext",)):
    command = [program("grpcurl"), *flags, daemon.address, method]
    return subprocess.run(command, user=user, cwd="/", env={}, capture_output=True, text=True, timeout=60)


def greet(connected, hello):
    with contextlib.closing(Wire(connected, lambda silent_s: silent_s < 30)) as wire:
        wire.send(fast.Call(greet=fast.Greeting(instance=hello.instance)))
        return wire.receive(fast.Answer)


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "[::1]"])
def test_a_loopback_port_lets_in_only_the_daemons_user(start_daemon, connect, host):
    daemon = start_daemon(listen=f"{host}:0", host_size="8MiB")
    own, engine = Plain(daemon), Engine(connect(daemon, transport="stream"))
    assert engine.save(engine.keys(4)) == engine.load(engine.keys(4)) == own.put(blocks(4)) == 4
    assert grpcurl(daemon, "ucm.v1.Store/Stats").returncode == 0

    for method in ("Hello", "Clear", "Watch"):
        assert "only its own user" in grpcurl(daemon, f"ucm.v1.Store/{method}", OTHER_USER).stderr
    assert '"SERVING"' in grpcurl(daemon, "grpc.health.v1.Health/Check", OTHER_USER).stdout
    hello = own.call("Hello")
    with as_other_user():
        bulk = socket.create_connection((parse_address("", daemon.address).host, hello.bulk_port))
        local = socket.socket(socket.AF_UNIX)
        local.connect(socket_name(hello.local_socket))
    assert greet(bulk, hello).code == grpc.StatusCode.UNAUTHENTICATED.value[0]
    with pytest.raises(ConnectionError):
        greet(local, hello)
    assert own.get(blocks(4)) == content(blocks(4))


@needs_root
def test_tls_alone_lets_no_other_user_in(start_daemon, connect, tmp_path):
    cert, key = make_certificate(tmp_path, "daemon")
    daemon = start_daemon(listen="127.0.0.1:0", host_size="8MiB", tls_cert_file=cert, tls_key_file=key)
    engine = Engine(connect(daemon, tls_ca_file=cert, transport="stream"))
    assert engine.save(engine.keys(4)) == 4
    assert "only its own user" in grpcurl(daemon, "ucm.v1.Store/Stats", OTHER_USER, ["-insecure"]).stderr


@needs_root
def test_another_user_gets_in_as_a_tenant(start_daemon, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(f"[guest]\ntoken = '{'x' * 16}'")
    daemon = start_daemon(listen="127.0.0.1:0", host_size="8MiB", tenants_file=tenants)
    flags = ["-plaintext", "-H", f"authorization: Bearer {'x' * 16}"]
    assert "quota" in grpcurl(daemon, "ucm.v1.Store/Stats", OTHER_USER, flags).stdout


@pytest.mark.parametrize("way", ["port", "abstract socket"])
def test_a_client_with_no_token_talks_to_no_other_user(start_daemon, monkeypatch, tmp_path_factory, way):
    with_no_room_beside = f"{tmp_path_factory.mktemp('s')}/".ljust(MAX_SOCKET_PATH_BYTES - 2, "s")
    daemon = start_daemon(listen="127.0.0.1:0" if way == "port" else with_no_room_beside, host_size="8MiB")
    ucm.connect(daemon.address).close()
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)  # so the daemon admits a client that takes it for another's
    with pytest.raises(ucm.DaemonError, match="another user listens there"):
        ucm.connect(daemon.address)


@pytest.mark.parametrize("only", ["sock_diag", "tables"])
@pytest.mark.parametrize(("ours", "called"), [("127.0.0.1",) * 2, ("::1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1")])
def test_the_kernel_names_the_user_of_a_live_socket_only(monkeypatch, only, ours, called):
    if only == "tables":
        monkeypatch.setattr(loopback, "_NETLINK_SOCK_DIAG", -1)
    else:
        monkeypatch.setattr(loopback, "_TABLES", ())
    is_root = os.geteuid() == 0
    with socket.create_server((ours, 0), family=socket.AF_INET6 if ":" in ours else socket.AF_INET) as listener:
        with as_other_user() if is_root else contextlib.nullcontext():
            client, user_id = socket.create_connection((called, listener.getsockname()[1])), os.geteuid()
        with client, listener.accept()[0] as accepted:
            assert loopback.peer_user(accepted) == user_id and loopback.peer_user(client) == os.geteuid()
            client.close()
            assert loopback.peer_user(accepted) is None
        assert loopback.user_at(loopback.endpoint(*listener.getsockname()[:2]), loopback.endpoint(ours, 1)) is None

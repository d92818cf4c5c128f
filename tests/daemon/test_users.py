"""A daemon with no tenants serves only its own user. The second user is a real one, so most of these need root."""

import codecs
import contextlib
import os
import socket
import stat
import subprocess
import tempfile

import grpc
import pytest

import ucm
from tests.support.engine import Engine
from tests.support.rpc import Plain, blocks, content, make_certificate
from tests.support.servers import program
from ucm.base.settings import read_settings
from ucm.connectors.options import Options
from ucm.daemon.protocol import loopback
from ucm.daemon.protocol.address import MAX_SOCKET_PATH_BYTES, parse_address, socket_name
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.wire import Wire
from ucm.daemon.server.permissions import Permissions

OTHER_USER = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@contextlib.contextmanager
def as_other_user():
    codecs.lookup("idna")  # that user may not read Python's files, and a codec that fails to load stays unknown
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


@needs_root
def test_a_sockets_group_lets_its_members_in_and_no_others(start_daemon, monkeypatch):
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        daemon = start_daemon(listen=f"unix://{home}/a/b/s", host_size="8MiB", socket_group=OTHER_USER + 1)
        modes = [os.stat(f"{home}/{name}") for name in ("a", "a/b", "a/b/s", "a/b/s.fast")]
        assert [(stat.S_IMODE(each.st_mode), each.st_gid) for each in modes] == [
            (mode, OTHER_USER + 1) for mode in (0o710, 0o710, 0o660, 0o660)
        ]
        options, groups = Options.read({"address": daemon.address}, []), os.getgroups()
        options.connect().close()  # the other user could not import what this needs
        with as_other_user(), pytest.raises(ucm.DaemonError, match=r"may not open its socket.*socket_group"):
            options.connect()
        os.setgroups([OTHER_USER + 1])
        try:
            with as_other_user(), options.connect() as store:
                engine = Engine(store)
                assert engine.save(keys := engine.keys(4)) == engine.load(keys) == 4
                assert "another user's" in store.stats().io_paths[daemon.address]
        finally:
            os.setgroups(groups)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"socket_group": "no-such-group"}, "no group 'no-such-group'"),
        ({"socket_group": "99999999999"}, "no group '99999999999'"),
        ({"socket_group": str(OTHER_USER)}, "not a member of '54321'"),
        ({"socket_mode": "rw"}, "socket_mode must be octal"),
        ({"socket_group": str(os.getegid()), "socket_mode": "640"}, "640 keeps socket_group out"),
        ({"socket_mode": "660", "listen": "127.0.0.1:0"}, "for a Unix socket"),
        ({"socket_mode": "660", "listen": "/" + "s" * 104}, "may have 102 bytes"),
    ],
)
def test_a_wrong_group_or_mode_is_named(monkeypatch, settings, cause):
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        Permissions(read_settings(settings), parse_address("listen", settings.get("listen", "/s")))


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

"""The API over plain gRPC."""

import base64
import json
import socket
import subprocess
import threading

import grpc
import pytest

from tests.support.engine import SPEC, Engine
from tests.support.faults import eventually
from tests.support.rpc import FAMILY, Plain, blocks, content
from tests.support.servers import program
from ucm.base.keys import key_array
from ucm.daemon.protocol.messages import MAX_KEYS, MAX_MESSAGE_BYTES, blocks_message
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import Wire


@pytest.fixture
def daemon(lasting_daemons):
    daemon = lasting_daemons("host+disk", "127.0.0.1:0")
    Plain(daemon).call("Clear", pb.ClearRequest())
    return daemon


def test_grpcurl_needs_nothing_but_reflection(daemon):
    def grpcurl(method, request=None):
        command = [
            program("grpcurl"),
            "-plaintext",
            *["-d", json.dumps(request)] * bool(request),
            daemon.address,
            method,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout

    key = base64.b64encode(bytes(range(32))).decode()
    wanted = {"family": {"namespace": key, "layers": 2, "page_bytes": 3, "model": "m"}, "keys": key}
    assert "ucm.v1.Store" in grpcurl("list") and "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    assert json.loads(grpcurl("ucm.v1.Store/Put", {"blocks": wanted, "data": "YWJjZGVm"})) == {"blocks": "1"}
    assert json.loads(grpcurl("ucm.v1.Store/Lookup", wanted))["blocks"] == 1
    assert '"data": "ZGVm"' in grpcurl("ucm.v1.Store/Get", {"blocks": wanted, "first_layer": 1})
    assert json.loads(grpcurl("ucm.v1.Store/Stats"))["bytes_by_model"] == {"m": "6"}


@pytest.mark.parametrize("tiers", ["host", "disk"])
def test_put_get_and_delete(lasting_daemons, tiers):
    client = Plain(lasting_daemons(tiers, None))
    assert client.put(blocks(200)) == 200 and client.put(blocks(900)) == 900
    assert client.get(blocks(1000)) == content(blocks(900))
    assert client.call("Prefetch", blocks(5)).blocks == (5 if tiers == "host" else 0)
    assert client.call("Delete", pb.Blocks(family=FAMILY, keys=blocks(4).keys[-32:])).blocks == 1
    reply = client.call("Lookup", blocks(5))
    assert (reply.blocks, reply.stored) == (3, b"\1\1\1\0\1")
    assert client.call("Clear", pb.ClearRequest(model="plain")).blocks == 899


def test_what_an_engine_saves_a_plain_client_reads(daemon, connect):
    engine = Engine(connect(daemon))
    engine.save(keys := engine.keys(2))
    family = engine.kv.families[0]
    pages = (engine.right_page(key, layer).numpy().tobytes() for key in keys for layer in range(SPEC.layers))
    assert Plain(daemon).get(blocks_message(family, family.stored_keys(key_array(keys)))) == b"".join(pages)


def test_a_pin_holds_until_its_time_is_up(start_daemon):
    client = Plain(start_daemon(host_size=4 * 3008))
    client.put(blocks(4))
    pin = client.call("Pin", pb.PinRequest(blocks=blocks(9), ttl_s=1000))
    assert pin.blocks == 4 and client.put(blocks(1, "other")) == 0
    client.call("Pin", pb.PinRequest(blocks=blocks(4), ttl_s=0.2))
    client.call("Unpin", pb.UnpinRequest(pin=pin.pin))
    eventually(lambda: client.put(blocks(1, "other")) == 1)


def test_a_router_sees_blocks_come_and_go(start_daemon):
    client = Plain(start_daemon(host_size=4 * 3008))
    events = client.call("Watch")
    assert next(events) == pb.Event()
    client.put(blocks(4)), client.put(blocks(1, "other"))
    evicted = pb.Blocks(family=FAMILY, keys=blocks(4).keys[-32:])
    second_half = pb.Blocks(family=FAMILY, keys=blocks(4).keys[-64:])  # a save gets half of the arena at a time
    expected = [("STORED", blocks(2)), ("STORED", second_half), ("EVICTED", evicted), ("STORED", blocks(1, "other"))]
    assert [next(events) for _ in expected] == [pb.Event(kind=kind, blocks=each) for kind, each in expected]
    events.cancel()


def family(**changes):
    return pb.Family(**{field.name: value for field, value in FAMILY.ListFields()} | changes)


BAD_REQUESTS = {
    "noise": ("Lookup", b"\xff\xff\xff", "INVALID_ARGUMENT"),
    "noise in a stream": ("Put", [b"\xff\xff\xff"], "INVALID_ARGUMENT"),
    "nothing": ("Put", [], "INVALID_ARGUMENT"),
    "no family": ("Get", pb.GetRequest(), "INVALID_ARGUMENT"),
    "short key": ("Lookup", pb.Blocks(family=FAMILY, keys=b"k"), "INVALID_ARGUMENT"),
    "no such layer": ("Get", pb.GetRequest(blocks=blocks(1), first_layer=2, layer_count=2), "INVALID_ARGUMENT"),
    "too many keys": ("Lookup", pb.Blocks(family=FAMILY, keys=bytes(32 * MAX_KEYS + 32)), "RESOURCE_EXHAUSTED"),
    "too large": ("Lookup", bytes(MAX_MESSAGE_BYTES + 1), "RESOURCE_EXHAUSTED"),
    "huge block": ("Put", [pb.PutRequest(blocks=blocks(1, family=family(page_bytes=1 << 26)))], "INVALID_ARGUMENT"),
    "short data": ("Put", [pb.PutRequest(blocks=blocks(1), data=bytes(2999))], "INVALID_ARGUMENT"),
    "long data": ("Put", [pb.PutRequest(blocks=blocks(1), data=bytes(3001))], "INVALID_ARGUMENT"),
    "wrong crc": ("Put", [pb.PutRequest(blocks=blocks(1), data=bytes(3000), crc32c=1)], "DATA_LOSS"),
    "repeated key": ("Put", [pb.PutRequest(blocks=pb.Blocks(family=FAMILY, keys=bytes(64)))], "INVALID_ARGUMENT"),
    "endless pin": ("Pin", pb.PinRequest(blocks=blocks(1), ttl_s=float("nan")), "INVALID_ARGUMENT"),
    "unknown pin": ("Unpin", pb.UnpinRequest(pin=b"?"), "NOT_FOUND"),
}


@pytest.mark.parametrize(("method", "request_", "status"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_gets_its_status_and_leaves_nothing(daemon, method, request_, status):
    client = Plain(daemon)
    assert client.status(method, iter(request_) if method == "Put" else request_) == status
    stats = client.call("Stats")
    assert stats.blocks == stats.pinned_blocks == stats.tiers["host"].used_bytes == 0


def test_a_key_cannot_be_read_as_a_larger_block(daemon):
    client = Plain(daemon)
    client.put(blocks(2))
    assert client.get(larger := blocks(2, family=family(page_bytes=1 << 20))) == b""
    assert client.call("Lookup", larger).blocks == 0


def test_data_beyond_the_last_block_is_refused(daemon):
    requests = [pb.PutRequest(blocks=blocks(1), data=bytes(3000)), pb.PutRequest(data=b"more")]
    assert Plain(daemon).status("Put", iter(requests)) == "INVALID_ARGUMENT"


def test_a_put_that_stalls_is_cut_off_and_its_room_freed(start_daemon):
    client, go_on = Plain(start_daemon(host_size="1MiB", load_timeout_s=0.3)), threading.Event()

    def requests():
        yield pb.PutRequest(blocks=blocks(4), data=bytes(10))
        go_on.wait(30)

    assert client.status("Put", requests()) == "CANCELLED"
    go_on.set()
    eventually(lambda: client.call("Stats").tiers["host"].used_bytes == 0)


def bulk_socket(daemon):
    hello = Plain(daemon).call("Hello")
    return Wire(socket.create_connection(("127.0.0.1", hello.bulk_port)), lambda silent_s: silent_s < 10), hello


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"\xff" * 4, "RESOURCE_EXHAUSTED"),
        (b"\3\0\0\0\xff\xff\xff", "INVALID_ARGUMENT"),
        (bytes(4), "FAILED_PRECONDITION"),
    ],
    ids=["too large", "noise", "no greeting"],
)
def test_the_bulk_socket_refuses_what_is_no_greeting(daemon, sent, code):
    wire, _ = bulk_socket(daemon)
    wire.socket.sendall(sent)
    assert wire.receive(fast.Answer).code == grpc.StatusCode[code].value[0]
    wire.close()


def test_a_tcp_client_cannot_publish_memory_that_it_did_not_fill(daemon):
    wire, hello = bulk_socket(daemon)

    def ask(**call):
        wire.send(fast.Call(**call))
        return wire.receive(fast.Answer)

    assert ask(greet=fast.Greeting(instance=hello.instance, wants_arena=True)).welcome.arena_bytes == 0
    assert "not shared" in ask(reserve=fast.Reserve(put=pb.PutRequest(blocks=blocks(1)), shared=True)).error
    assert "no room" in ask(publish=pb.Empty()).error
    assert ask(reserve=fast.Reserve(put=pb.PutRequest(blocks=blocks(1)))).room.positions
    wire.send(fast.Call(publish=pb.Empty()))
    wire.socket.sendall(bytes(3 * 1024))
    assert "damaged" in wire.receive(fast.Answer).error
    wire.close()
    assert Plain(daemon).call("Lookup", blocks(1)).blocks == 0

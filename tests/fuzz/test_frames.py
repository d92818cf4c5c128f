"""The bulk socket, from both ends, with a daemon of the test's own."""

import contextlib
import socket

import pytest

from tests.daemon.test_rpc import bulk_socket
from tests.fuzz.mutations import cases, mutate_field, mutated
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.rpc import Plain, blocks, content
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import Wire

STORED = blocks(4)
CALLS = (
    fast.Call(load=fast.Load(get=pb.GetRequest(blocks=STORED, layer_count=2))),
    fast.Call(reserve=fast.Reserve(put=pb.PutRequest(blocks=blocks(2, "new")), ahead_blocks=1)),
    fast.Call(publish=pb.Empty()),
    fast.Call(release=fast.Release(intact_blocks=1, damaged=bytes(8))),
    fast.Call(lookup=STORED),
    fast.Call(prefetch=STORED),
    fast.Call(hint=pb.HintRequest(blocks=blocks(2, "new"), ended=True)),
    fast.Call(unpin=pb.UnpinRequest(pin=bytes(16))),
    fast.Call(stats=pb.Empty()),
    fast.Call(changes=fast.Changes(seen=1)),
    fast.Call(annotate=fast.Notes(blocks=blocks(1, "new"), lengths=(4).to_bytes(8, "little"), texts=b"note")),
    fast.Call(notes=STORED),
)


@pytest.fixture
def daemon(start_daemon):
    """It fails the test if it logs a traceback."""
    return start_daemon(listen="127.0.0.1:0", host_size="8MiB")


def test_no_call_harms_the_daemon_or_its_blocks(daemon):
    plain = Plain(daemon)
    plain.put(STORED), plain.call("Pin", pb.PinRequest(blocks=STORED, ttl_s=3600))
    for rng in cases(150):
        wire, hello = bulk_socket(daemon)
        with contextlib.closing(wire), contextlib.suppress(OSError):
            wire.send(fast.Call(greet=fast.Greeting(instance=hello.instance)))
            for chosen in rng.choices(CALLS, k=6):
                (call := fast.Call()).CopyFrom(chosen)
                for _ in range(rng.randrange(3)):
                    mutate_field(rng, call)
                data = call.ByteSize().to_bytes(4, "little") + call.SerializeToString()
                wire.socket.sendall(data[:5] + mutated(rng, data[5:]) if rng.random() < 0.1 else data)
            wire.socket.shutdown(socket.SHUT_WR)
            while True:
                wire.receive_into(memoryview(bytearray(1 << 16)))
    assert plain.get(STORED) == content(STORED)
    eventually(lambda: plain.call("Stats").pinned_blocks == 4)


def test_no_damaged_frame_gives_a_client_a_wrong_byte(daemon, connect, monkeypatch):
    engine, real = Engine(store := connect(daemon, transport="stream", load_timeout_s=0.5)), Wire.receive
    keys, counts = engine.keys(6), set()
    engine.save(keys[:4])
    for rng in cases(150):

        def receive(wire, kind, *more, rng=rng):
            message = real(wire, kind, *more)
            if (kind is fast.Frame or (kind is fast.Answer and message.HasField("lease"))) and rng.random() < 0.4:
                mutate_field(rng, message if kind is fast.Frame else message.lease)
            return message

        monkeypatch.setattr(Wire, "receive", receive)
        counts.add(engine.load(keys))  # it checks the bytes
        monkeypatch.setattr(Wire, "receive", real)
        eventually(lambda: engine.load(keys) == 4)
    assert {0, 4} <= counts and store.stats().blocks == 4

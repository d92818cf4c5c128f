"""KV events, as a router that follows llm-d's and Dynamo's rules would read them."""

import threading
from collections import Counter

import msgspec
import pytest
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

import ucm
from tests.engines.vllm.engine import BLOCK, WINDOWED
from tests.engines.vllm.test_recurrent import FAMILIES
from tests.support.engine import Engine as Neighbour
from tests.support.faults import eventually
from tests.support.models import tokens
from ucm.connectors.vllm import events
from ucm.storage_backends.nvme.notes import NOTES_NAME

HOST, DISK, REMOTE = ("CPU", "LOCAL"), ("STORAGE", "LOCAL"), ("STORAGE", "REMOTE")
PROMPT = tokens(3 * BLOCK + 1)
FORK = PROMPT[:BLOCK] + tokens(2 * BLOCK + 1, 1)  # with PROMPT, five blocks
SALT = "the tenant's secret"


class Router:
    """It drops a block whose parent it does not know, counts repeated events, and forgets all at a reset."""

    def __init__(self, engine):
        self.events, self._prefixes, self._counts, self._lock = [], {}, Counter(), threading.Lock()
        engine.scheduler.kv_event_publisher.publish = self._hear

    def blocks(self):
        """How many are in each of UCM's tiers."""
        with self._lock:
            assert set(self._counts.values()) <= {0, 1}
            return Counter(place for place, _, _ in self._counts.elements())

    def prefixes(self):
        with self._lock:
            return {self._prefixes[block] for _, _, block in self._counts.elements()}

    def await_blocks(self, expected):
        """The engine takes no step meanwhile."""
        eventually(lambda: self.blocks() == expected)

    def described(self, medium):
        """All that its events say of each block."""
        blocks = {}
        for event in (each for each in self.events if hasattr(each, "token_ids") and each.medium == medium):
            parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
            for n, block in enumerate(event.block_hashes):
                own = parents[n], event.token_ids[n * size : (n + 1) * size], event.extra_keys[n]
                kind = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
                blocks[event.group_idx, block] = *own, event.lora_name, kind
        return blocks

    def _hear(self, batch):
        with self._lock:
            for event in msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=KVEventBatch).events:
                self.events.append(event)
                if isinstance(event, AllBlocksCleared):
                    self._prefixes, self._counts = {}, Counter()
                elif isinstance(event, BlockRemoved):
                    self._count(event, -1)
                elif event.parent_block_hash is None or event.parent_block_hash in self._prefixes:
                    before = self._prefixes.get(event.parent_block_hash, ())
                    for n, block in enumerate(event.block_hashes, 1):
                        self._prefixes[block] = (*before, *event.token_ids[: n * event.block_size])
                    self._count(event, 1)

    def _count(self, event, change):
        for block in event.block_hashes if event.medium != "GPU" else []:
            self._counts[(event.medium, event.locality), event.group_idx, block] += change


@pytest.fixture
def routed(start):
    def started(folder=None, daemon=None, **arguments):
        options = {"load_when": "always"} | ({"address": daemon.address} if daemon else {})
        config = KVEventsConfig(True, "null")
        engine = start(folder, options, enable_prefix_caching=True, kv_events_config=config, **arguments)
        return engine, Router(engine)

    return started


def prefixes_of(*prompts):
    return {tuple(prompt[:end]) for prompt in prompts for end in range(BLOCK, len(prompt), BLOCK)}


def flood(store, blocks):
    """Pushes the engine's blocks out of the host tier."""
    neighbour = Neighbour(store, pages=blocks)
    neighbour.save(neighbour.keys(blocks))
    store.flush()


def test_blocks_are_described_as_vllm_describes_its_own(routed, checkpoint, store):
    architecture, changes, _ = WINDOWED[0]
    engine, router = routed(checkpoint(architecture, **changes)[0])
    engine.ask(PROMPT, cache_salt=SALT)
    router.await_blocks({HOST: store.stats().blocks})
    own, stored = router.described("GPU"), router.described("CPU")
    kinds = {group: block[-1] for (group, _), block in own.items()}
    assert set(kinds.values()) == {("full_attention", None), ("sliding_window", 50)}
    # vLLM's events for a window skip blocks, so those of full attention stand for both groups.
    full = {name: block[:-1] for (group, name), block in own.items() if kinds[group][0] == "full_attention"}
    assert stored == {(group, name): (*full[name], kinds[group]) for group, name in stored}
    assert {name for _, name in stored} == full.keys() and {group for group, _ in stored} == kinds.keys()
    store.clear()
    router.await_blocks({})


def test_a_recurrent_state_comes_through_vllms_own_sockets(start, checkpoint, store, sockets):
    def replayed():
        asker.send_multipart([b"", bytes(8)])
        batches = iter(lambda: asker.recv_multipart()[-1], b"")
        heard = [event for batch in batches for event in msgspec.msgpack.decode(batch, type=KVEventBatch).events]
        return {event.kv_cache_spec_kind: event for event in heard if event.medium == "CPU"}

    config = KVEventsConfig(True, "zmq", f"ipc://{sockets}/events", f"ipc://{sockets}/replay")
    arguments = {"worker_cls": "tests.engines.vllm.recurrent_kernels.Worker", "kv_events_config": config}
    engine = start(checkpoint("lfm2", **FAMILIES["lfm2"])[0], enable_prefix_caching=True, **arguments)
    block = engine.scheduler.block_size
    engine.ask(prompt := tokens(3 * block + 5))
    with zmq.Context() as context, context.socket(zmq.DEALER) as asker:
        asker.connect(config.replay_endpoint)
        eventually(lambda: replayed().keys() == {"full_attention", "mamba"})
        attention, state = replayed()["full_attention"], replayed()["mamba"]
    assert [state.parent_block_hash, *state.block_hashes] == attention.block_hashes[-2:]
    assert state.token_ids == prompt[2 * block : 3 * block]


def test_a_block_is_listed_under_its_fastest_tier(routed, start_daemon):
    daemon = start_daemon(host_size="512KiB", disk_size="64MiB", policy="lru")
    engine, router = routed(daemon=daemon)
    engine.ask(PROMPT)
    router.await_blocks({HOST: 3})
    with ucm.connect(daemon.address) as store:
        flood(store, 64)
        router.await_blocks({DISK: 3})
        engine.reset()
        assert engine.ask(PROMPT)[1] == 3 * BLOCK
        router.await_blocks({HOST: 3})
        store.flush()
    daemon.kill()
    router.await_blocks({})
    daemon.start()
    router.await_blocks({DISK: 3})
    assert router.prefixes() == prefixes_of(PROMPT)


def test_a_block_that_only_a_remote_has_is_listed_until_that_loses_it(routed, start_daemon, tmp_path):
    daemon = start_daemon(host_size="512KiB", policy="lru", remote=(remote := f"file://{tmp_path}"))
    engine, router = routed(daemon=daemon)
    for prompt in (PROMPT, FORK):
        engine.ask(prompt)
    router.await_blocks({HOST: 5})
    with ucm.connect(daemon.address) as store:
        store.flush()
        flood(store, 32)
    router.await_blocks({REMOTE: 5})
    with ucm.open(host_size="1MiB", remote=remote) as other_host:
        other_host.clear()
    router.await_blocks({})


def test_a_warm_store_is_announced_after_a_restart(routed, start_daemon):
    daemon, salted = start_daemon(host_size="4MiB", disk_size="64MiB"), tokens(2 * BLOCK + 1, 2)
    engine, router = routed(daemon=daemon)
    engine.ask(salted, cache_salt=SALT)
    for prompt in (PROMPT, FORK):
        engine.ask(prompt)
    router.await_blocks({HOST: 7})
    before = router.described("CPU")
    with ucm.connect(daemon.address) as store:
        ((_, view),) = engine.scheduler.connector._scheduler._shards.views
        eventually(lambda: len(store.runtime.sources[-1].catalog().notes(view.families[0])) == 5)
        store.flush()
    engine.close()
    daemon.kill()
    assert SALT.encode() not in (daemon.folder / NOTES_NAME).read_bytes()
    daemon.start()

    engine, router = routed(daemon=daemon)
    engine.ask([1])
    router.await_blocks({DISK: 5})
    assert router.prefixes() == prefixes_of(PROMPT, FORK)
    assert router.described("STORAGE").items() <= before.items()
    assert engine.ask(salted, cache_salt=SALT)[1] == 2 * BLOCK
    router.await_blocks({DISK: 5, HOST: 2})


def test_routers_hear_again_after_a_reset_but_only_of_the_present_weights(routed):
    engine, router = routed()
    engine.ask(PROMPT)
    router.await_blocks({HOST: 3})
    for prompt, known in ((FORK, [PROMPT, FORK]), (other := tokens(BLOCK + 1, 3), [other]), ([1], [PROMPT, FORK])):
        engine.reset()
        engine.ask(prompt)
        eventually(lambda known=known: router.prefixes() == prefixes_of(*known))
        router.await_blocks({HOST: len(prefixes_of(*known))})
        engine.llm.collective_rpc("negate_values")


def test_beyond_the_limit_tails_are_withdrawn_before_their_heads(routed, monkeypatch):
    monkeypatch.setattr(events, "MAX_LISTED_BYTES", 2000)  # three blocks
    engine, router = routed()
    for prompt in (PROMPT, FORK):
        engine.ask(prompt)
    eventually(lambda: router.prefixes() == prefixes_of(FORK))

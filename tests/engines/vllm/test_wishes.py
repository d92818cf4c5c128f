"""What a request says of its own blocks, why it missed, and the erasure of its salt."""

import json

import pytest

import ucm
from tests.engines.vllm.documents import ask
from tests.engines.vllm.engine import BLOCK, WINDOWED
from tests.engines.vllm.test_drafting import PROPOSER, accepted_in
from tests.support.cli import ucm_json
from tests.support.daemon import Daemon
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens
from ucm.base.metrics import MISS_CAUSES
from ucm.base.misses import Cause, Wording, token_marks
from ucm.connectors.vllm.messages import Description
from ucm.connectors.vllm.shards import Shards
from ucm.store import explanation

PROMPT = tokens(3 * BLOCK + 5)


def missed(engine):
    counts = {cause: engine.counted(f"ucm_missed_tokens {cause}") for cause in MISS_CAUSES}
    return {cause: count for cause, count in counts.items() if count}


def test_a_request_that_is_not_to_be_saved_hits_and_leaves_nothing(start, store, model):
    engine = start(options={"reuse": "adaptive", "compress": "keydiff,ratio=0.5"})
    ask(engine, PROMPT[: BLOCK + 1], 1)
    for wishes in ({"save": False}, {"save": "no"}, {"save": False, "chunk": True}, {"save": False, "compress": True}):
        assert ask(engine, PROMPT, 2 * BLOCK, **wishes) == (plain_greedy(model, PROMPT, 2 * BLOCK), BLOCK)
    assert store.stats().blocks == 1


def test_malformed_hints_fail_neither_their_request_nor_their_neighbours(start, store, model):
    engine = start()
    wrong = {"ttl_s": [1], "prefetch": "yes", "prefetch_in_s": -1, "ended": 1, "compress": "all", "colour": "red"}
    assert ask(engine, PROMPT, **wrong, pin_s="60s") == (plain_greedy(model, PROMPT, 4), 0)
    eventually(lambda: store.stats().pinned_blocks == 3)
    for value in (1e99, float("nan"), {"a": 1}, True, "a" * 100_000):
        assert ask(engine, tokens(BLOCK + 1, 1), pin_s=value)[0] == plain_greedy(model, tokens(BLOCK + 1, 1), 4)
    assert store.stats().pinned_blocks == 3


def test_a_pinned_prompt_stays_and_a_paused_one_comes_back(start, store, tmp_path_factory):
    ask(start(), PROMPT[: BLOCK + 1], 1)
    block_bytes = store.stats().tiers["host"].used_bytes
    sizes = {"host_size": 12 * block_bytes, "policy": "lru"}
    with Daemon(tmp_path_factory.mktemp("d"), **sizes) as daemon, ucm.connect(daemon.address) as own:
        engine = start(options={"address": daemon.address})
        ask(engine, PROMPT, pin_s=60)
        eventually(lambda: own.stats().pinned_blocks == 3)
        for seed in (1, 2):
            ask(engine, tokens(12 * BLOCK + 1, seed), 1)
        assert ask(engine, PROMPT)[1] == 3 * BLOCK
    with Daemon(tmp_path_factory.mktemp("d"), **sizes, disk_size="32MiB") as daemon, ucm.connect(daemon.address) as own:

        def tiers():
            return [span.tier for span in explanation.explain(own.runtime, own.runtime.recipes()[0], PROMPT, None)]

        engine = start(options={"address": daemon.address})
        ask(engine, PROMPT, prefetch_in_s=8)
        ask(engine, tokens(12 * BLOCK + 1, 1), 1)
        eventually(lambda: own.runtime.recipes() and tiers() == ["disk", None])
        eventually(lambda: tiers() == ["host", None])  # with no step of the engine's


def test_a_prefetch_reaches_blocks_that_the_request_does_not_load(start, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d"), host_size="8MiB", disk_size="32MiB") as daemon:
        engine = start(options={"address": daemon.address}, enable_prefix_caching=True)
        ask(engine, PROMPT)
        with ucm.connect(daemon.address) as own:
            own.flush()
            daemon.kill()
            daemon.start()
        with ucm.connect(daemon.address) as own:
            eventually(lambda: ask(engine, PROMPT, 1, prefetch=True) and own.stats().tiers["host"].blocks == 3)
        assert engine.counted("ucm_loaded_tokens disk") == 0


def test_each_computed_token_has_one_cause(start, store, checkpoint, lose_blocks, lasting_daemon, tmp_path):
    engine = start(options={"load_mode": "async"})
    ask(engine, PROMPT, ttl_s=0.01)
    eventually(lambda: store.stats().blocks == 0)
    ask(engine, PROMPT + tokens(BLOCK, 1))
    ask(engine, PROMPT[:9])
    assert missed(engine) == {"never_seen": 4 * BLOCK, "expired": 3 * BLOCK, "too_short": 5 + 5 + 9}
    lose_blocks(2)
    ask(engine, PROMPT)
    assert missed(engine)["store_away"] == BLOCK

    other = start(checkpoint(seed=1)[0], dtype="bfloat16")
    ask(other, PROMPT[: 2 * BLOCK + 1], 1)
    assert missed(other) == {"other_model": 2 * BLOCK, "too_short": 1}
    eventually(lambda: store.stats().counters["missed_tokens_other_model"] >= 2 * BLOCK)

    (request := tmp_path / "request.json").write_text(json.dumps({"prompt": PROMPT}))
    (report,) = ucm_json("explain", "--connect", lasting_daemon.address, request)["prompts"]
    assert [span["tier"] or span["cause"] for span in report["spans"]] == ["host", "other_model", "too_short"]
    differences = report["stored_elsewhere"][0]["differences"]
    assert differences["dtype"] == ["bfloat16", "float32"] and "weights" in differences


@pytest.mark.parametrize(("architecture", "changes", "groups"), WINDOWED[:1])
def test_an_explanation_has_the_hit_that_the_engine_gets(start, store, checkpoint, architecture, changes, groups):
    engine, prompt = start(checkpoint(architecture, **changes)[0]), tokens(8 * BLOCK + 3)
    ask(engine, prompt[: 6 * BLOCK + 1], 1, cache_salt="a")
    eventually(lambda: any("gemma2" in recipe.model for recipe in store.runtime.recipes()[:1]))
    for salt in ("a", "b"):
        spans = explanation.explain(store.runtime, store.runtime.recipes()[0], prompt, salt)
        assert explanation.hit_tokens(spans) == ask(engine, prompt, 1, cache_salt=salt)[1] == 6 * BLOCK * (salt == "a")
    assert missed(engine) == {"never_seen": (6 + 2 + 8) * BLOCK, "too_short": 7}


def test_blocks_and_documents_have_their_requests_salt(start, store):
    engine = start(options={"reuse": "adaptive", "compress": "keydiff,ratio=0.5"})
    ask(engine, PROMPT, cache_salt="kept")
    for seed, wishes in enumerate([{}, {"chunk": True}, {"compress": True}]):
        ask(engine, tokens(200, seed), BLOCK, cache_salt="gone", **wishes)
    assert engine.counted("ucm_stored_documents chunk") == engine.counted("ucm_stored_documents compressed") == 1
    assert store.usage("gone").ownerless_bytes == 0
    store.clear(salt="gone")
    assert store.stats().blocks == store.usage("kept").blocks == 3


def test_drafting_are_not_kept_of_an_erased_salt_or_of_a_request_that_says_so(start, store, model, tmp_path):
    draft = {"adaptive": False, "path": str(tmp_path), "tokenizer": "tiny"}
    engine, prompt = start(options={"draft": draft}, speculative_config=PROPOSER), tokens(20)
    answer = plain_greedy(model, prompt, 50)
    ask(engine, prompt, 50, cache_salt="a", save=False)
    unaided = accepted_in(engine, prompt, answer, cache_salt="a")
    assert unaided < 10 < 35 < accepted_in(engine, prompt, answer, cache_salt="a")
    store.clear(salt="a")
    eventually(lambda: not list(tmp_path.glob("*.draft")))
    assert accepted_in(engine, prompt, answer, cache_salt="a") == unaided


def test_an_uncounted_miss_of_pages_with_two_shapes_gets_its_cause(store):
    spec = ucm.KVSpec("two", 2, 1, 8, "float16", groups=[ucm.LayerGroup([0]), ucm.LayerGroup([1], kv_heads=2)])
    shards, keys = Shards(store, [Description([(0, spec)], "host")]), {0: spec.keys(range(32))}
    wording = Wording(token_marks(range(32), 16, 0), is_noted=False)
    assert shards.why_missed(keys, shards.look_up(keys, is_counted=False), wording).tolist() == [Cause.NEVER_SEEN] * 2

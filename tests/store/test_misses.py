"""Each missed token has one cause."""

import time

import numpy as np
import pytest

import ucm
from tests.support.engine import Engine
from tests.support.faults import damage_page, eventually
from tests.support.models import tiny_model, tokens
from tests.support.rpc import Plain, blocks
from ucm.base.misses import token_marks
from ucm.connectors.hf import Runner
from ucm.store.cost import CostModel


def missed(store):
    counters = store.stats().counters.items()
    return {name.removeprefix("missed_tokens_"): n for name, n in counters if name.startswith("missed_tokens_") and n}


@pytest.fixture(params=["embedded", "daemon"])
def open_any(request, open_store, start_daemon, connect):
    return open_store if request.param == "embedded" else lambda **settings: connect(start_daemon(**settings))


def test_evicted_expired_and_new_blocks_are_told_apart(open_any):
    engine = Engine(store := open_any(host_size="128KiB", policy="lru"))  # 8 blocks
    engine.save(engine.keys(6, "old"))
    engine.save(engine.keys(4, "short-lived"))
    assert engine.kv.lookup(engine.keys(7, "old")) == 4
    assert missed(store) == {"evicted": 2 * 16, "never_seen": 16}

    engine.kv.hint(engine.keys(4, "short-lived"), ttl_s=0.01)
    time.sleep(0.02)
    assert engine.kv.lookup(engine.keys(4, "short-lived")) == 0
    store.clear()
    assert engine.kv.lookup(engine.keys(3, "old")) == 0
    assert missed(store) == {"evicted": 2 * 16, "never_seen": 4 * 16, "expired": 4 * 16}


def test_blocks_behind_a_damaged_one_miss_for_its_sake(open_store, folder):
    engine = Engine(store := open_store(disk_size="8MiB"))
    engine.save(keys := engine.keys(5))
    store.flush()
    damage_page(folder, engine.right_page(keys[2], 1))
    assert engine.load(keys) == 2 == engine.kv.lookup(engine.keys(6))
    assert missed(store) == {"damaged": 3 * 16, "never_seen": 16}


def test_the_misses_of_an_outage_reach_the_daemon_that_comes_back(start_daemon, connect):
    engine = Engine(store := connect(daemon := start_daemon(host_size="1MiB")))
    daemon.kill()
    assert engine.kv.lookup(engine.keys(3)) == 0 and missed(store) == {"store_away": 3 * 16}
    daemon.start()
    assert Plain(daemon).call("Lookup", blocks(2)).blocks == 0
    observer = connect(daemon)
    eventually(lambda: missed(observer) == {"store_away": 3 * 16, "never_seen": 2 * 16})
    assert missed(store) == missed(observer)


def test_a_remote_that_is_away_may_have_the_blocks(open_store, tmp_path):
    engine = Engine(store := open_store(host_size="1MiB", remote=f"file://{tmp_path}/not/mounted"))
    eventually(lambda: engine.kv.lookup(engine.keys(2)) or "store_away" in missed(store))


def test_a_runner_knows_another_models_prompt_a_short_one_and_a_slow_hit(open_any, monkeypatch):
    store, prompt = open_any(host_size="4MiB"), tokens(70)
    first, second = Runner(tiny_model(), store), Runner(tiny_model(seed=1), store, block_tokens=32)
    first.generate(prompt, 1)
    assert missed(store) == {"never_seen": 64, "too_short": 6}
    second.generate(prompt[:64] + tokens(32, 1), 1)
    assert missed(store) == {"never_seen": 64 + 32, "too_short": 6, "other_model": 64}
    second.generate(prompt[:64], 1, salt="another customer")
    monkeypatch.setattr(CostModel, "blocks_to_load", lambda *_: 1)
    first.generate(prompt, 1)
    assert missed(store) == {"never_seen": 160, "too_short": 12, "other_model": 64, "cheaper_to_compute": 48}


def test_marks_depend_on_every_token_and_its_place():
    prompt = list(range(64))
    marks = token_marks(prompt, 16, 0)
    assert np.array_equal(marks[1::2], token_marks(prompt, 32, 0))
    prompt[20], prompt[21] = prompt[21], prompt[20]
    assert (marks == token_marks(prompt, 16, 0)).tolist() == [True, False, False, False]


def test_a_damaged_list_of_engines_costs_nothing(folder):
    with ucm.open(disk_path=folder, disk_size="8MiB") as store:
        Runner(tiny_model(), store).generate(tokens(40), 1)
    (folder / "ucm-engines.json").write_text('[["", "{}"], 7')
    with ucm.open(disk_path=folder, disk_size="8MiB") as store:
        assert Runner(tiny_model(), store).generate(tokens(40), 1).reused_tokens == 32
        assert len(store.runtime.recipes()) == 1

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ucm
from ucm.attention.blocks.pool import Pool
from ucm.attention.plain import LayerTraits
from ucm.sparse import Sparse
from ucm.sparse.budget import Budget


@pytest.mark.parametrize(
    ("setting", "stored", "requests", "blocks"),
    [
        (Sparse(), 400, 1, 100),
        (Sparse(), 31, 1, 31),
        (Sparse(keep=0.001), 400, 1, 4),
        (Sparse(budget_tokens=2048), 400, 1, 128),
        (Sparse(keep=0.1, budget_tokens=2048), 400, 1, 40),
        (Sparse(shared_tokens=4096), 400, 1, 256),
        (Sparse(shared_tokens=4096), 400, 4, 64),
        (Sparse(shared_tokens=4096), 400, 1000, 16),
    ],
)
def test_the_budget_is_the_least_that_any_rule_allows(setting, stored, requests, blocks):
    assert Budget(setting, 16, 500).blocks(stored, requests) == blocks


def test_the_budget_follows_a_latency_target_down_and_up():
    budget = Budget(Sparse(step_s=0.05), 16, 2000)

    def settle(block_s):
        for _ in range(200):
            budget.observe_step(step_s := 0.01 + budget.blocks(2000, 1) * block_s)
        return step_s

    assert 0.04 < settle(1e-4) <= 0.05 and 0.04 < settle(4e-5) <= 0.05
    settle(1)
    assert budget.blocks(2000, 1) == 16


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_the_pool_gives_the_chosen_blocks_and_fetches_only_those_that_it_lacks(seed, slots):
    random, pool = np.random.default_rng(seed), Pool(LayerTraits(2, 2, 1, 0, torch.int64), 1, slots, 20, "cpu")
    pool.tail[:], before = -1, [set(), set()]
    for _ in range(20):
        count = random.integers(1, slots + 1)
        chosen = np.stack([random.permutation(20)[:count] for _ in range(2)])
        if (missing := pool.admit(chosen)) and random.random() < 0.3:
            pool.pages[missing.places[missing.places >= 0]] = -2
            pool.forget(missing)
            missing = pool.admit(chosen)
        for row, head in zip(*np.nonzero(missing.places >= 0), strict=True) if missing else []:
            assert missing.blocks[row] not in before[head]
            pool.pages[missing.places[row, head]] = 100 * head + missing.blocks[row]
        held = pool.pages.flatten()[pool.page_ids(chosen)]
        assert held.tolist() == [[*(100 * n + own), -1] for n, own in enumerate(chosen)]
        before = [set(own) for own in chosen]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "group", "block_tokens", "tail"), [(64, 3, 16, 1), (128, 1, 12, 12), (20, 2, 4, 3)])
def test_attention_over_the_pool_equals_attention_over_its_chosen_rows(dtype, dim, group, block_tokens, tail):
    torch.manual_seed(0)
    pool = Pool(LayerTraits(2, 2 * group, dim, dim, dtype), block_tokens, 5, 20, "cpu")
    pool.pages.normal_()
    pool.tail[:, tail:] = torch.nan
    pool.admit(chosen := np.array([[1, 4, 9], [0, 4, 19]]))
    queries = torch.randn(2, group, dim) / 2
    rows = pool.pages[torch.from_numpy(pool.page_ids(chosen))].flatten(1, 2)[:, : 3 * block_tokens + tail].double()
    expected = (queries.double() @ rows[..., :dim].mT).softmax(-1) @ rows[..., dim:]
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    assert (pool.attend(queries, chosen, tail).reshape(2, group, dim) - expected).abs().max() < tolerance


@pytest.mark.parametrize("text", ["gsa", "quest,keep=0.5", "mean,max_bytes=4096,dense_layers=[0,3],prefetch=false"])
def test_a_setting_is_written_as_it_is_read(text):
    assert str(Sparse.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("gas", "did you mean 'gsa'"),
        ("gsa,keep=0", "above 0 and at most 1"),
        ("gsa,keep=25", "above 0 and at most 1"),
        ("gsa,keep=nan", "above 0 and at most 1"),
        ("gsa,kep=1", "did you mean 'keep'"),
        ("gsa,keep", "NAME=VALUE"),
        ("gsa,step_s=-1", "seconds"),
        ("gsa,max_bytes=lots", "a size"),
        ("gsa,dense_layers=[-1]", "dense_layers"),
        ("gsa,prefetch=1", "true or false"),
    ],
)
def test_a_wrong_setting_names_its_fault(text, problem):
    with pytest.raises(ucm.InvalidArgumentError, match=problem):
        Sparse.parse(text)

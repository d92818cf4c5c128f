import pytest

import ucm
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

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ucm.attention.compressed import budgets
from ucm.attention.compressed.layer import Layer
from ucm.attention.plain import LayerTraits
from ucm.base.quantize import FORMATS


def counts(scores, *arguments):
    return [kept.sum(1).tolist() for kept in budgets.choose(scores, *arguments)]


def random_scores(layers, entries):
    return list(torch.rand(layers, 2, entries, generator=torch.Generator().manual_seed(0)))


def test_ties_go_to_the_later_entry_and_padding_never_stays():
    scores = torch.tensor([[1, 1, 1, 0], [-math.inf, -math.inf, -math.inf, 0]])
    assert budgets.best(scores, 2).tolist() == [[False, True, True, False], [False, False, False, True]]


def test_a_weak_head_keeps_a_fifth_and_a_strong_one_gets_the_rest():
    scores = [torch.stack([torch.rand(100), 1 + torch.rand(100)])]
    assert counts(scores, 50, 0.2, "uniform") == [[10, 90]]


def test_a_pyramid_falls_in_a_line_unless_its_tip_would_be_too_small():
    assert counts(random_scores(3, 4000), 2000, 1, "pyramid") == [[3900] * 2, [2000] * 2, [100] * 2]
    assert counts(random_scores(3, 1000), 600, 1, "pyramid") == [[936] * 2, [600] * 2, [264] * 2]
    assert counts(random_scores(3, 1000), 100, 1, "pyramid") == [[100] * 2] * 3


def test_entropy_gives_more_to_layers_that_spread_their_attention_up_to_all_they_have():
    assert counts(random_scores(3, 100), 50, 1, "entropy", [1, 4, 95]) == [[16] * 2, [34] * 2, [100] * 2]


def test_explicit_ratios_go_by_layer_or_by_head():
    ratios = (0.1, (0.5, 0.9))
    assert counts(random_scores(2, 100), 100 * (1 - budgets.mean_ratio(ratios)), 1, ratios) == [
        [90, 90],
        [50, 10],
    ]


@given(st.sampled_from([0, 0.2, 1]), st.sampled_from(budgets.LAYERS), st.integers(1, 300))
def test_all_budgets_have_the_same_total(floor, layers, budget):
    kept = counts(random_scores(4, 300), budget, floor, layers, [1, 9, 30, 2])
    assert sum(map(sum, kept)) == 8 * budget and min(map(min, kept)) >= 1


@pytest.mark.parametrize("name", FORMATS)
def test_eviction_never_quantizes_an_entry_again(name):
    torch.manual_seed(0)
    layer, seen = Layer(LayerTraits(3, 3, 64, 32, torch.float32), FORMATS[name], torch.device("cpu")), {}
    for start in range(0, 200, 50):
        layer.append(rows := torch.randn(3, 50, 96), start)
        layer.settle(torch.rand(layer.positions.shape) < torch.tensor([[0.9], [0.5], [0.1]]))
        entries = layer.entries(start + 50, 1)
        for head, place in (entries.positions >= 0).nonzero().tolist():
            position, row = (
                int(entries.positions[head, place]),
                torch.cat([entries.keys[head, place], entries.values[head, place]]),
            )
            assert torch.equal(seen.setdefault((head, position), row), row)
            assert (
                position < start
                or (row - rows[head, position - start]).abs().max() < 4.2 / (2 ** FORMATS[name][0].bits - 1) + 0.25
            )

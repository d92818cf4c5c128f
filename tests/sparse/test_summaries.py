"""Summaries against their definitions, and the kernels against the reference. Without a GPU, Triton interprets."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.sparse.batches import DEVICE, batch_of
from tests.support.faults import run_python
from ucm.attention.blocks import gsa, kernel
from ucm.sparse.settings import SCORERS

SHAPES = [(16, 64), (16, 128), (5, 22), (1, 3), (32, 8), (8, 96), (64, 256)]


def random_keys(tokens, dim, seed=0, blocks=19):
    torch.manual_seed(seed)
    return torch.randn(blocks, 2, tokens, dim) * torch.rand(dim) * 3 + torch.randn(dim), torch.randn(2, 3, dim) / 2


def logits_of(method, queries, summaries, tokens):
    """Of one request, whose earlier blocks are all of these."""
    batch = batch_of(torch.arange(len(summaries) + 1)[None], [len(summaries) * tokens + 1], block_tokens=tokens)
    return SCORERS[method].logits(queries[None], summaries, batch)[0, :, :, :-1]


@pytest.mark.parametrize("method", SCORERS)
@pytest.mark.parametrize(("tokens", "dim"), SHAPES)
def test_a_summary_has_its_stated_size_and_depends_on_its_block_alone(method, tokens, dim):
    scorer, (keys, queries) = SCORERS[method], random_keys(tokens, dim)
    keys[3] = 0
    summaries = scorer.summarize(keys)
    assert summaries.shape == (19, 2, scorer.summary_bytes(tokens, dim))
    logits = logits_of(method, queries, summaries, tokens)
    assert logits.shape == (2, 3, 19) and logits.isfinite().all()
    torch.testing.assert_close(
        logits_of(method, queries, scorer.summarize(keys[7:8]), tokens), logits[..., 7:8], atol=0.2, rtol=0
    )


@given(st.integers(0, 10**6), st.sampled_from(SHAPES), st.sampled_from([1e-3, 1, 1e3]))
def test_quests_score_is_never_below_a_blocks_largest_logit(seed, shape, size):
    keys, queries = random_keys(*shape, seed)
    largest = torch.einsum("hgd,bhtd->hgbt", queries, keys * size).amax(-1)
    assert (
        logits_of("quest", queries, SCORERS["quest"].summarize(keys * size), shape[0]) >= largest - 1e-4 * size
    ).all()


def test_the_mean_scores_the_mean_key():
    keys, queries = random_keys(16, 64)
    logits = logits_of("mean", queries, SCORERS["mean"].summarize(keys), 16)
    torch.testing.assert_close(logits, torch.einsum("hgd,bhd->hgb", queries, keys.mean(2)), atol=0.15, rtol=0)


def test_gsa_recovers_keys_that_lie_in_four_directions_and_an_outlier():
    torch.manual_seed(0)
    keys = torch.randn(9, 2, 16, 3) @ torch.randn(9, 2, 3, 64) + torch.randn(64)
    keys[:, :, 5] += 4 * torch.randn(9, 2, 64)
    center, directions, coordinates = gsa.read(SCORERS["gsa"].summarize(keys), 16, 64)
    estimate = (center[:, :, None] + coordinates @ directions).transpose(0, 1)
    spread = (keys - keys.mean(2, keepdim=True)).norm()
    assert (estimate - keys).norm() < 0.16 * spread  # what four bits lose


def test_gsa_takes_under_a_sixteenth_of_16_bit_kv():
    assert SCORERS["gsa"].summary_bytes(16, 128) < 16 * 256 * 2 / 16


@pytest.mark.parametrize(("tokens", "dim"), [(16, 64), (5, 22), (64, 256)])
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_gsas_directions_are_the_singular_ones(tokens, dim, size):
    keys = random_keys(tokens, dim)[0] * size
    found = torch.nn.functional.normalize(torch.stack(gsa._singular_directions(keys, 3), 2), dim=-1)
    expected = torch.linalg.svd(keys.double(), full_matrices=False).Vh[:, :, :3]
    assert (found * expected).sum(-1).abs().min() > 0.999


@pytest.mark.parametrize(("tokens", "dim"), SHAPES)
def test_both_kernels_give_the_references_logits(tokens, dim):
    keys, queries = random_keys(tokens, dim)
    queries, summaries = torch.stack([queries, -queries, queries]), SCORERS["gsa"].summarize(keys)
    table, lengths = torch.stack([torch.randperm(19) for _ in queries]), [19 * tokens, 2 * tokens + 1, 0]
    batch = batch_of(table, lengths, block_tokens=tokens)
    expected = gsa.reference_logits(queries, summaries, batch)
    on_cpu = SCORERS["gsa"].logits(queries, summaries, batch)  # it rounds queries to 8 bits
    on_device = kernel.kernel_logits(
        queries.to(DEVICE), summaries.to(DEVICE), batch_of(table.to(DEVICE), lengths, block_tokens=tokens)
    )
    for logits, tolerance in ((on_cpu, 0.25), (on_device.cpu(), 1e-3)):
        assert (logits - expected).masked_fill(batch.is_beyond[:, None, None], 0).abs().max() < tolerance


def test_stored_summaries_keep_their_meaning():
    stored = torch.tensor(list(b"".join(hashlib.sha256(bytes([n])).digest() for n in range(2))), dtype=torch.uint8)
    scales = torch.tensor([0.01, 0.001, 0.002, 0.003, 0.004]).view(torch.uint8)
    queries = torch.tensor([[[1.0, -2.0, 0.5, 3.0]]])
    found = {
        "gsa": logits_of("gsa", queries, torch.cat([scales, stored[:20]])[None, None], 2),
        "quest": logits_of("quest", queries, torch.cat([scales[:4], stored[:8]])[None, None], 2),
        "mean": logits_of("mean", queries, torch.cat([scales[:4], stored[:4]])[None, None], 2),
    }
    assert {name: round(float(logit), 2) for name, logit in found.items()} == {
        "gsa": -0.98,
        "quest": -3.56,
        "mean": -2.88,
    }


def test_the_kernel_compiles_for_a_gpu():
    script = """
        import triton
        from triton.backends.compiler import GPUTarget
        from ucm.attention.blocks.kernel import TILE_BLOCKS, logits_kernel

        names = logits_kernel.arg_names
        kinds = ["*fp32", "*i8", "*fp32", "*i64", "*i64", "*fp32", "i32", *["constexpr"] * 7]
        shape = dict(zip(names[7:], [4, 128, 128, 16, 16, 468, TILE_BLOCKS]))
        source = triton.compiler.ASTSource(logits_kernel, dict(zip(names, kinds)), shape)
        print(len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))
    """
    assert int(run_python(script, TRITON_INTERPRET="0")) > 0

"""The scorer against its definition, and the kernel against the scorer. Without a GPU, Triton interprets."""

import pytest
import torch

from tests.support.faults import run_python
from ucm.attention.compressed.entries import Entries
from ucm.attention.plain import LayerTraits
from ucm.attention.rope import Rope
from ucm.attention.scorers import kernel
from ucm.attention.scorers.expected_attention import ExpectedAttention, expected_logits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("through_output", [False, True])
def test_the_score_is_that_of_gaussian_queries_under_the_mean_rotation(through_output):
    torch.manual_seed(0)
    rope, positions, weight = Rope(0.7 ** torch.arange(4), 8), torch.arange(20), torch.randn(5, 2 * 8)
    unrotated, keys, values = torch.randn(1, 2, 20, 8), torch.randn(1, 20, 8), torch.randn(1, 20, 8)
    entries = Entries(
        keys, values, positions[None], 20, 8**-0.5, LayerTraits(1, 2, 8, 8, keys.dtype, None, rope, weight)
    )
    scores = ExpectedAttention(through_output=through_output).score(
        None, entries, rope.rotate(unrotated, positions), 10
    )

    rotation = torch.stack([rope.rotate(torch.eye(8), torch.tensor(place)).T for place in range(20, 532)]).mean(0)
    attention = sizes = 0
    for queries, output in zip(unrotated[0, :, 4:], weight.chunk(2, 1), strict=True):
        mean, covariance = rotation @ queries.mean(0), rotation @ queries.T.cov(correction=0) @ rotation.T
        attention += (keys[0, 4:] @ mean / 8**0.5 + (keys[0, 4:] @ covariance @ keys[0, 4:].T).diag() / 16).softmax(
            0
        ) / 2
        sizes += (values[0, 4:] @ output.T if through_output else values[0, 4:]).norm(dim=1) / 2
    torch.testing.assert_close(scores[0, 4:], (attention + 0.005) * sizes)


@pytest.mark.parametrize(("width", "dtype", "is_interleaved"), [(64, torch.float32, False), (40, torch.float16, True)])
def test_the_kernel_gives_the_references_logits(width, dtype, is_interleaved):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        rope, keys = Rope(torch.rand(16), width, is_interleaved), torch.randn(2, 70, 2 * width).to(dtype)[..., :width]
        given = keys, torch.randn(2, 3, width), torch.randn(2, 3, width, width) / 50, rope, *torch.rand(2, width)
    torch.testing.assert_close(kernel.expected_logits(*given), expected_logits(*given), atol=1e-3, rtol=1e-3)


def test_the_kernel_compiles_for_a_gpu():
    script = """
        import triton
        from triton.backends.compiler import GPUTarget
        from ucm.attention.scorers.kernel import TILE_ENTRIES, logits_kernel

        shape = {"GROUP": 4, "WIDTH": 128, "PADDED_WIDTH": 128, "TILE": TILE_ENTRIES}
        kinds = ["*bf16", "*fp32", "*fp32", "*i64", "*fp32", "*fp32", "i32", "i32", "i32", *["constexpr"] * 4]
        source = triton.compiler.ASTSource(logits_kernel, dict(zip(logits_kernel.arg_names, kinds)), shape)
        print(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 1}).metadata.shared)
    """
    assert 0 < int(run_python(script, TRITON_INTERPRET="0")) <= 227 << 10

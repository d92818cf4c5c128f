# mypy: allow-untyped-decorators
"""Expected Attention's logits in one Triton kernel, which keeps the mixed keys out of memory."""

import torch
import triton
import triton.language as tl

from ucm.attention.rope import Rope

TILE_ENTRIES = 64


@triton.jit(do_not_specialize=["entries", "head_stride"])
def logits_kernel(
    keys: tl.tensor,
    means: tl.tensor,  # [heads, GROUP, WIDTH]
    covariances: tl.tensor,  # [heads, GROUP, WIDTH, WIDTH]
    partners: tl.tensor,
    weights: tl.tensor,  # [2, WIDTH]: of each channel, and of its partner
    logits: tl.tensor,
    entries: tl.tensor,
    head_stride: tl.tensor,
    entry_stride: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    entry, channel = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED_WIDTH)
    real = channel < WIDTH
    rows = keys + head * head_stride + entry.to(tl.int64)[:, None] * entry_stride
    inside = (entry < entries)[:, None] & real[None, :]
    partner = tl.load(partners + channel, mask=real, other=0)
    own_weight = tl.load(weights + channel, mask=real, other=0.0)
    partner_weight = tl.load(weights + WIDTH + channel, mask=real, other=0.0)
    mixed = tl.load(rows + channel[None, :], mask=inside, other=0.0).to(tl.float32) * own_weight[None, :]
    mixed += tl.load(rows + partner[None, :], mask=inside, other=0.0).to(tl.float32) * partner_weight[None, :]
    for member in range(GROUP):
        query = head * GROUP + member
        mean = tl.load(means + query * WIDTH + channel, mask=real, other=0.0)
        cells = covariances + (query * WIDTH + channel[:, None]) * WIDTH + channel[None, :]
        covariance = tl.load(cells, mask=real[:, None] & real[None, :], other=0.0)
        spread = tl.dot(mixed, covariance, input_precision="tf32x3")
        total = tl.sum((spread * 0.5 + mean[None, :]) * mixed, axis=1)
        tl.store(logits + query * entries + entry, total, mask=entry < entries)


def expected_logits(
    keys: torch.Tensor,
    mean: torch.Tensor,
    covariance: torch.Tensor,
    rope: Rope,
    own: torch.Tensor,
    partner: torch.Tensor,
) -> torch.Tensor:
    (heads, entries, width), group = keys.shape, mean.shape[1]
    logits = torch.empty(heads, group, entries, device=keys.device)
    given = keys, mean.contiguous(), covariance.contiguous(), rope.partners, torch.stack([own, partner]), logits
    shape = {"GROUP": group, "WIDTH": width, "PADDED_WIDTH": max(16, triton.next_power_of_2(width))}
    with torch.cuda.device(keys.get_device()):  # -1, on a CPU, changes nothing
        launch = logits_kernel[triton.cdiv(entries, TILE_ENTRIES), heads]
        launch(*given, entries, keys.stride(0), keys.stride(1), **shape, TILE=TILE_ENTRIES, num_stages=1)
    return logits

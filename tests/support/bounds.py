"""The errors that docs/codecs.md allows, worked out with none of the codecs' own code."""

import torch

CODECS = ["fp8", "int8", "kivi4", "kivi2"]


def like_kv(shape, seed=0):
    """[..., tokens, width]. Channels differ in size a thousandfold and tokens tenfold, so a wrong axis shows."""
    random = torch.Generator().manual_seed(seed)
    channels = 10 ** (3 * torch.rand(*shape[:-2], 1, shape[-1], generator=random) - 2)
    return torch.randn(shape, generator=random) * channels * 10 ** torch.rand(*shape[:-1], 1, generator=random)


def is_within_bounds(codec, is_keys, exact, lossy):
    """For the keys or the values of pages, [..., 16 or a multiple of 32 tokens, width]."""
    rounding, (tokens, width) = torch.finfo(lossy.dtype).eps, exact.shape[-2:]
    if codec == "fp8":
        tile = 16, width
    elif is_keys:
        tile = min(tokens, 32), 1
    else:
        tile = 1, width if codec == "int8" else min(width, 32)
    exact, lossy = (each.double().unflatten(-1, (-1, tile[1])).unflatten(-3, (-1, tile[0])) for each in (exact, lossy))
    low, high = exact.amin((-3, -1), keepdim=True), exact.amax((-3, -1), keepdim=True)
    largest = torch.maximum(high, -low)
    if codec == "fp8":
        allowed = torch.maximum(exact.abs() / 16, largest / 448 / 1024)
    elif codec == "int8":
        allowed = largest / 254
    else:
        allowed = (high - low + low.abs() / 64) / (2 ** int(codec[-1]) - 1) / 2
    return bool(((lossy - exact).abs() <= 1.02 * allowed + rounding * lossy.abs() + 1e-7).all())


def holds_within_bounds(codec, key_dim, exact, lossy):
    """For pages of [..., tokens, K then V]. They must also differ, or the codec did nothing."""
    sides = [(True, slice(key_dim)), (False, slice(key_dim, None))]
    return not torch.equal(exact, lossy) and all(
        is_within_bounds(codec, is_keys, exact[..., cut], lossy[..., cut])
        for is_keys, cut in sides
        if exact[..., cut].numel()
    )

"""The lossy number formats of KV, for the model's own memory and for the store's codecs."""

import torch

from ucm.base.codec import FORMATS, Format, channels_in_tile

__all__ = ["FORMATS", "Format", "channels_in_tile", "dequantize", "quantize"]

_FP8_MAX = 448.0
_LARGEST = 2.0**120  # so that neither a tile's range nor a rounded number overflows


def quantize(numbers: torch.Tensor, form: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """From [..., tokens, width], where `tokens` is a multiple of the format's.

    Gives packed codes, [..., tokens, bytes], and in bfloat16 each tile's scale and, below 8 bits, its zero point:
    [..., tiles of tokens, tiles of channels, 1 or 2]. NaN and infinity count as 0, or they would ruin their tiles.
    """
    own = numbers.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    own.nan_to_num_(0, 0, 0).clamp_(-_LARGEST, _LARGEST)
    channels = channels_in_tile(form, own.shape[-1])
    tiles = own.view(*own.shape[:-2], own.shape[-2] // form.tokens, form.tokens, own.shape[-1] // channels, channels)
    if form.bits == 8:
        scales = _rounded_up(tiles.abs().amax((-3, -1), keepdim=True) / (_FP8_MAX if form.is_float else 127))
        tiles /= scales
        codes = own.to(torch.float8_e4m3fn) if form.is_float else own.round_().to(torch.int8)
        return codes.view(torch.uint8), scales.squeeze(-3).bfloat16()
    low, high = tiles.amin((-3, -1), keepdim=True), tiles.amax((-3, -1), keepdim=True)
    zeros = low.bfloat16().float()
    zeros = torch.where(zeros > low, (low - low.abs() / 128).bfloat16().float(), zeros)
    scales = _rounded_up((high - zeros) / (2**form.bits - 1))
    tiles.sub_(zeros).div_(scales).round_()
    return _pack(own, form.bits), torch.cat([scales, zeros], -1).squeeze(-3).bfloat16()


def dequantize(codes: torch.Tensor, scales: torch.Tensor, form: Format, width: int) -> torch.Tensor:
    """In float32. The scales may also have been repeated, to one row for each token."""
    factors = scales[..., :1].unsqueeze(-3).float()
    if form.is_float:
        # Moved into a float16, an E4M3's bits read as 1/256 of it. On a CPU, torch's own cast takes 6 times as long.
        halves = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        numbers, factors = halves.view(torch.float16).float(), factors * 256
    elif form.bits == 8:
        numbers = codes.view(torch.int8).float()
    else:
        parts = [codes >> shift & 2**form.bits - 1 for shift in range(0, 8, form.bits)]
        numbers = torch.cat(parts, -1)[..., :width].float()
    if numbers.numel():
        tiles = torch.unflatten(torch.unflatten(numbers, -1, (scales.shape[-2], -1)), -3, (scales.shape[-3], -1))
        tiles *= factors
        if form.bits < 8:
            tiles += scales[..., 1:].unsqueeze(-3).float()
    return numbers


def _rounded_up(scales: torch.Tensor) -> torch.Tensor:
    """To a bfloat16 that is not smaller and not zero, so that no code overflows. Unlike float16, it has the range."""
    return (scales * (1 + 2**-7)).clamp_(min=1e-30).bfloat16().float()


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From floats. A byte holds channels a quarter or a half of the width apart, so unpacking is a concatenation."""
    if spare := -codes.shape[-1] % (8 // bits):
        codes = torch.nn.functional.pad(codes, (0, spare))
    packed, *others = codes.chunk(8 // bits, -1)
    for number, part in enumerate(others, 1):
        packed = packed.add(part, alpha=1 << bits * number)
    return packed.to(torch.int16).to(torch.uint8)  # 4 times as fast on a CPU as in one cast

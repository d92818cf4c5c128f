import math

import pytest
import torch

from tests.support.bounds import CODECS, is_within_bounds, like_kv
from ucm.base.quantize import FORMATS, dequantize, quantize

EVERY_FORMAT = pytest.mark.parametrize(("codec", "side"), [(codec, side) for codec in CODECS for side in (0, 1)])


def round_trip(numbers, form):
    return dequantize(*quantize(numbers, form), form, numbers.shape[-1])


@EVERY_FORMAT
@pytest.mark.parametrize("width", [1, 7, 64])
def test_errors_stay_within_half_a_step(codec, side, width):
    exact = like_kv((2, 3, 64, width))
    for numbers in (exact, exact.bfloat16(), exact * 1e30, exact + 3000, -exact.abs(), exact * 0, exact * 0 + 0.3):
        before = numbers.clone()
        assert is_within_bounds(codec, side == 0, numbers, round_trip(numbers, FORMATS[codec][side]))
        assert torch.equal(numbers, before)


@EVERY_FORMAT
def test_codes_are_packed(codec, side):
    form = FORMATS[codec][side]
    codes, scales = quantize(like_kv((3, 32, 62)), form)
    assert (codes.shape, codes.dtype, scales.dtype) == (
        (3, 32, math.ceil(62 * form.bits / 8)),
        torch.uint8,
        torch.bfloat16,
    )


@EVERY_FORMAT
def test_nan_and_infinity_count_as_zero(codec, side):
    zeroed, form = like_kv((32, 64)), FORMATS[codec][side]
    spoiled = zeroed.clone()
    zeroed[5, :3], spoiled[5, :3] = 0, torch.tensor([math.nan, math.inf, -math.inf])
    assert torch.equal(round_trip(spoiled, form), round_trip(zeroed, form))


@EVERY_FORMAT
def test_the_largest_numbers_stay_finite(codec, side):
    numbers = like_kv((32, 64)).sign() * torch.finfo(torch.float32).max
    restored = round_trip(numbers, FORMATS[codec][side])
    assert restored.isfinite().all() and torch.equal(restored.sign(), numbers.sign())


@EVERY_FORMAT
def test_scales_may_be_repeated_for_each_token(codec, side):
    form = FORMATS[codec][side]
    codes, scales = quantize(like_kv((2, 64, 64)), form)
    repeated = scales.repeat_interleave(form.tokens, -3)
    assert torch.equal(
        dequantize(codes[:, 5:40], repeated[:, 5:40], form, 64), dequantize(codes, scales, form, 64)[:, 5:40]
    )


@EVERY_FORMAT
def test_no_tokens_give_no_numbers(codec, side):
    assert round_trip(torch.zeros(2, 0, 64), FORMATS[codec][side]).shape == (2, 0, 64)


def test_each_fp8_code_reads_as_torch_reads_it():
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)  # all but NaN
    numbers = dequantize(codes, torch.ones(1, 1, 1).bfloat16(), FORMATS["fp8"][0], 254)
    assert torch.equal(numbers, codes.view(torch.float8_e4m3fn).float())

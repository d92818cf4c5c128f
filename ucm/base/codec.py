"""The lossy formats, and where a codec puts a page's numbers. It needs no torch, so that a spec knows its sizes."""

from typing import NamedTuple

from ucm.base.arrays import round_up

ENCODABLE_DTYPES = ("float32", "float16", "bfloat16")

_ALL = 0  # channels
_SCALE_BYTES = 2
_PAGE_ALIGN_BYTES = 8  # the widest word of the GPU's copy kernel


class Format(NamedTuple):
    """A scale serves a tile of `tokens` by `channels`. Codes of 8 bits have a sign; smaller ones have a zero point."""

    bits: int
    tokens: int
    channels: int
    is_float: bool = False


# For keys, then values. Some channels of keys hold outliers, so integer keys have a scale for each channel.
FORMATS = {
    "fp8": (Format(8, 16, _ALL, is_float=True), Format(8, 16, _ALL, is_float=True)),
    "int8": (Format(8, 32, 1), Format(8, 1, _ALL)),
    "kivi4": (Format(4, 32, 1), Format(4, 1, 32)),
    "kivi2": (Format(2, 32, 1), Format(2, 1, 32)),
}


def channels_in_tile(form: Format, width: int) -> int:
    return next(count for count in range(min(form.channels or width, width), 0, -1) if width % count == 0)


class Side(NamedTuple):
    """The keys or the values of one page: [heads, tokens, width]."""

    is_keys: bool
    form: Format
    heads: int
    tokens: int
    width: int

    @property
    def scales_shape(self) -> tuple[int, int, int, int]:
        tiles = self.tokens // self.form.tokens, self.width // channels_in_tile(self.form, self.width)
        return self.heads, *tiles, 1 if self.form.bits == 8 else 2

    @property
    def scales_bytes(self) -> int:
        heads, token_tiles, channel_tiles, numbers = self.scales_shape
        return heads * token_tiles * channel_tiles * numbers * _SCALE_BYTES

    @property
    def codes_bytes(self) -> int:
        return self.heads * self.tokens * -(-self.width * self.form.bits // 8)


class Encoding(NamedTuple):
    """An encoded page is each side's scales, then each side's codes, then zeros up to `page_bytes`."""

    sides: tuple[Side, ...]

    @classmethod
    def of(cls, codec: str, heads: int, tokens: int, key_dim: int, value_dim: int) -> "Encoding":
        described = zip((True, False), FORMATS[codec], (key_dim, value_dim), strict=True)
        return cls(
            tuple(Side(is_keys, _fitted(form, tokens), heads, tokens, dim) for is_keys, form, dim in described if dim)
        )

    @property
    def section_bytes(self) -> list[int]:
        """The zeros at the end are the last section."""
        used = [side.scales_bytes for side in self.sides] + [side.codes_bytes for side in self.sides]
        return [*used, round_up(sum(used), _PAGE_ALIGN_BYTES) - sum(used)]

    @property
    def page_bytes(self) -> int:
        return sum(self.section_bytes)


def _fitted(form: Format, block_tokens: int) -> Format:
    """A tile never crosses a block's end, since blocks are loaded and evicted one by one."""
    whole_tiles = (count for count in range(form.tokens, block_tokens) if block_tokens % count == 0)
    return form._replace(tokens=next(whole_tiles, block_tokens))

"""Turns a cap in tokens or bytes into room for the next pass, and a budget for when that is used up."""

import sys
from collections.abc import Sequence

from ucm.attention.plain import LayerTraits
from ucm.base.errors import InvalidArgumentError
from ucm.base.quantize import FORMATS, Format, channels_in_tile
from ucm.base.sizes import format_size
from ucm.compression.settings import Compress

_INTERVAL_TOKENS = 512
_NOTE_BYTES = 4  # a position, or one of a scorer's numbers
_STATE_BYTES = 64  # for each head, at most


class Cap:
    """Tokens are the mean over all heads. Compression cuts to the cap less `interval`, so the cap is never passed."""

    def __init__(self, compress: Compress, layers: Sequence[LayerTraits]) -> None:
        scorer = compress.scorer
        notes_bytes = sum(layer.kv_heads * _NOTE_BYTES * (1 + scorer.notes) for layer in layers)
        plain_bytes = sum(layer.kv_heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize for layer in layers)
        self._new_token_bytes = plain_bytes + notes_bytes
        self._max_tokens = compress.max_tokens or sys.maxsize
        self._max_bytes = int(compress.max_bytes or sys.maxsize)
        self._max_bytes -= sum(
            layer.query_heads * (scorer.buffered_queries() * layer.key_dim * layer.dtype.itemsize + _STATE_BYTES)
            for layer in layers
        )
        most_tokens = max(0, self.room_tokens(0, 0))
        self._interval = compress.interval or max(1, min(_INTERVAL_TOKENS, most_tokens // 2))
        self.settled_bytes = self._max_bytes - self._interval * self._new_token_bytes
        if formats := FORMATS.get(compress.quantize or ""):
            sides = (zip(formats, (layer.key_dim, layer.value_dim), strict=True) for layer in layers)
            plain_bytes = sum(
                layer.kv_heads * sum(_packed_bytes(*side) for side in own)
                for layer, own in zip(layers, sides, strict=True)
            )
        self.budget = min(self._max_tokens - self._interval, self.settled_bytes // (plain_bytes + notes_bytes))
        if self.budget <= (protected := sum(scorer.protected(0, is_decoding=True))):
            cap = format_size(int(compress.max_bytes or 0)) if most_tokens < self._max_tokens else self._max_tokens
            raise InvalidArgumentError(
                f"a cap of {cap}, less an interval of {self._interval} tokens, leaves {max(0, self.budget)} tokens, "
                f"and {compress.method} always keeps {protected}: raise the cap, or lower `interval`"
            )

    def room_tokens(self, held_tokens: float, held_bytes: int) -> int:
        """`held_bytes` is without the buffer of queries."""
        return min(int(self._max_tokens - held_tokens), (self._max_bytes - held_bytes) // self._new_token_bytes)


def _packed_bytes(form: Format, width: int) -> int:
    scale_bytes = width // channels_in_tile(form, width) * (2 if form.bits == 8 else 4) + 1
    return -(-width * form.bits // 8) - (-scale_bytes // form.tokens)

"""What a text is about, as a short vector. The product of two tells how close their texts are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucm.base.errors import InvalidArgumentError
from ucm.speculation._native import SKETCH_BYTES
from ucm.speculation.suffix_index import Tokens

Embed = Callable[[list[int]], Any]

_COMMON_TOKENS = 256


def sketch(tokens: Tokens, embed: Embed | None) -> NDArray[np.int8]:
    """Of length 127. Without `embed`, it stands for the distinct tokens, the rare ones most."""
    if embed is None:
        features = np.unique(tokens).astype(np.uint64)
        values = np.log1p(features / _COMMON_TOKENS)  # tokenizers number their pieces from common to rare
        hashes = (features + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ hashes >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)
        places, signs = hashes.astype(np.int64) % SKETCH_BYTES, np.where(hashes >> np.uint64(23), -1, 1)
        vector = np.bincount(places, values * signs, SKETCH_BYTES)
    else:
        values = _checked(embed(tokens.tolist()))
        vector = np.bincount(np.arange(len(values)) % SKETCH_BYTES, values, SKETCH_BYTES)
    return np.rint(vector * (127 / (np.linalg.norm(vector) or 1))).astype(np.int8)


def _checked(embedding: Any) -> NDArray[np.float64]:
    try:
        values = np.asarray(embedding.tolist() if hasattr(embedding, "tolist") else embedding, np.float64)
        if values.ndim == 1 and len(values) and np.isfinite(values).all():
            return values
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"embed must return one vector of finite numbers, not {embedding!r:.60}")

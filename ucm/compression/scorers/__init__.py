"""Each scorer says what one layer's entries are worth. Its fields are its options."""

from ucm.compression.scorers.base import Scorer
from ucm.compression.scorers.expected_attention import ExpectedAttention
from ucm.compression.scorers.fd_kvc import FractionalDecay
from ucm.compression.scorers.h2o import HeavyHitters
from ucm.compression.scorers.keydiff import KeyDiff
from ucm.compression.scorers.kvzip import KVzip
from ucm.compression.scorers.sage_kv import SageKV
from ucm.compression.scorers.snapkv import SnapKV
from ucm.compression.scorers.streaming import Streaming

SCORERS: dict[str, type[Scorer]] = {
    "expected-attention": ExpectedAttention,
    "fd-kvc": FractionalDecay,
    "keydiff": KeyDiff,
    "sage-kv": SageKV,
    "h2o": HeavyHitters,
    "snapkv": SnapKV,
    "streaming": Streaming,
    "kvzip": KVzip,
}

__all__ = ["SCORERS", "Scorer"]

"""Each scorer says what one layer's entries are worth. Its fields are its options."""

from ucm.attention.scorers.base import Scorer
from ucm.attention.scorers.expected_attention import ExpectedAttention
from ucm.attention.scorers.fd_kvc import FractionalDecay
from ucm.attention.scorers.h2o import HeavyHitters
from ucm.attention.scorers.keydiff import KeyDiff
from ucm.attention.scorers.kvzip import KVzip
from ucm.attention.scorers.sage_kv import SageKV
from ucm.attention.scorers.snapkv import SnapKV
from ucm.attention.scorers.streaming import Streaming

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

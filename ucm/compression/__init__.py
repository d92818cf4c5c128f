"""KV compression that frees memory: `Runner(model, store, compress=Compress(...))`. See docs/compression.md."""

from ucm.compression.guard import Guard, GuardReport
from ucm.compression.settings import Compress

__all__ = ["Compress", "Guard", "GuardReport"]

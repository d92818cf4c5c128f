"""The connector for Hugging Face transformers. It needs UCM's `hf` extra."""

from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.generation import Result
from ucm.connectors.hf.runner import Runner
from ucm.connectors.hf.user_cache import UCMCache

__all__ = ["CompressedCache", "Result", "Runner", "UCMCache"]

"""The connector for Hugging Face transformers. It needs UCM's `hf` extra."""

from ucm.connectors.hf.cache import UCMCache
from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.generation import Result
from ucm.connectors.hf.runner import Runner

__all__ = ["CompressedCache", "Result", "Runner", "UCMCache"]

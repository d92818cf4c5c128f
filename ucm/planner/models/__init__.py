"""What a model's config says about its KV cache, weights and arithmetic. Needs neither torch nor transformers."""

from ucm.planner.models.shape import ModelShape
from ucm.planner.models.source import read_model

__all__ = ["ModelShape", "read_model"]

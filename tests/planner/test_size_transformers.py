"""A quick part of `tools/model_shapes.py check`, on small configs that leave the most to their classes."""

import pytest

from tests.planner.test_size_models import LLAMA

model_shapes = pytest.importorskip("tools.model_shapes")


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "gemma4_text", "num_hidden_layers": 8, "num_kv_shared_layers": 2},
        {"model_type": "cohere2"},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
        {"model_type": "minicpm3", "num_key_value_heads": 8},
        {"model_type": "lfm2", "full_attn_idxs": [2]},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_sizes_equal_those_of_a_real_cache(fields):
    assert model_shapes.compare(LLAMA | {"hidden_size": 1024, "vocab_size": 100_000} | fields) == ("exact", "")

"""Tells the store how a runner makes its keys, for `ucm explain`."""

import os

from ucm.base.recipe import Recipe
from ucm.connectors.hf.model import Model
from ucm.store.view import KVView

_DIGITS = 12


def recipe_of(model: Model, view: KVView) -> Recipe:
    spec, name = view.spec, str(model.module.config.name_or_path)
    parts = {
        "model config": spec.model,
        "weights": spec.weights[:_DIGITS],
        "dtype": spec.dtype,
        "block size": str(spec.block_tokens),
    }
    return Recipe(
        engine="transformers",
        names=[name],
        tokenizer=os.path.abspath(name) if os.path.exists(name) else name,
        seed=spec.namespace.hex(),
        adapter="",
        key_tokens=spec.block_tokens,
        lookahead_tokens=0,
        parts=parts,
        shards=view.shards(),
    )

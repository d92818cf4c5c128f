"""Counts why pages miss, and tells the store how their keys are made. One rank does that for a server."""

import os

import numpy as np
from sglang.srt import runtime_context as context

from ucm.base.arrays import Bytes, leading
from ucm.base.keys import digest_of, label_bytes
from ucm.base.misses import Wording, tokens_by_cause
from ucm.base.recipe import Recipe
from ucm.connectors.sglang import VERSIONS
from ucm.connectors.sglang.identity import shown_settings
from ucm.store.view import KVView

_MARK_BYTES = 8


def count_misses(view: KVView, hashes: list[str], keys: list[bytes], tiers: Bytes) -> None:
    if (hit := leading(tiers != 0)) < len(keys):
        # SGLang's hashes cover the tokens and the salt, and no model.
        marks = np.frombuffer(b"".join(digest_of(each.encode())[:_MARK_BYTES] for each in hashes), np.uint64)
        causes = view.why_missed(keys, hit, Wording(marks))
        view.runtime.count_misses(tokens_by_cause(causes, view.spec.block_tokens))


def announce(views: list[KVView], namespace: bytes, settings: str | bytes, way: str) -> None:
    """`namespace` and `settings` are those that `adopt_keys` is given."""
    published, spec = context.get_context(), views[0].spec
    if not published.is_config_namespace_published("model"):
        return
    name, tokenizer = published.config_leaf("served_model_name"), published.config_leaf("tokenizer_path")
    parts = {"SGLang version": VERSIONS[-1], "way in": way, "weights": spec.model, "page size": str(spec.block_tokens)}
    parts |= {"tensor-parallel size": str(spec.tp_size), "codec": str(spec.codec)}
    views[0].runtime.announce(
        Recipe(
            engine="SGLang",
            names=[name, published.config_leaf("model_path")],
            tokenizer=os.path.abspath(tokenizer) if os.path.exists(tokenizer) else tokenizer,
            seed=digest_of(b"adopted", namespace, label_bytes("settings", settings)).hex(),
            adapter="",
            key_tokens=spec.block_tokens,
            lookahead_tokens=0,
            parts=parts | shown_settings(),
            shards=[shard for view in views for shard in view.shards()],
        )
    )

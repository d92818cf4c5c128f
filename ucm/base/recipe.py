"""How an engine makes the keys of a prompt. It leaves this with the store, for `ucm explain`."""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.base.family import Family
from ucm.base.keys import digest_of

MAX_RECIPE_BYTES = 256 << 10


class Shard(NamedTuple):
    """A hit needs all of a recipe's shards."""

    family: Family
    block_tokens: int
    window_blocks: int


@dataclass(frozen=True)
class Recipe:
    engine: str  # "vLLM", "SGLang" or "transformers"
    names: list[str]  # that a request may call the model
    tokenizer: str  # its name or folder
    seed: str  # in hex: all that the keys cover but the salt and the tokens
    adapter: str  # the same, for what `root_key` takes as one
    key_tokens: int
    lookahead_tokens: int
    parts: dict[str, str]  # of the seed and the adapter, for people
    shards: list[Shard]

    @property
    def model(self) -> str:
        """As `ucm stat` lists it."""
        return self.shards[0].family.model

    @property
    def identity(self) -> str:
        return digest_of(self.seed.encode(), self.adapter.encode()).hex()

    def to_json(self) -> bytes:
        shards = [
            [family.namespace.hex(), family.layers, family.page_bytes, family.label.decode(), *sizes]
            for family, *sizes in self.shards
        ]
        return json.dumps(asdict(self) | {"shards": shards}, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Recipe":
        try:
            fields: dict[str, Any] = json.loads(text)
            shards = [
                Shard(Family(bytes.fromhex(namespace), layers, page_bytes, label.encode()), tokens, window)
                for namespace, layers, page_bytes, label, tokens, window in fields["shards"]
            ]
            fields["shards"] = shards
            recipe = cls(**fields)
            if len(text) <= MAX_RECIPE_BYTES and recipe._is_sound():
                return recipe
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise InvalidArgumentError("an engine's description of its keys is malformed")

    def _is_sound(self) -> bool:
        texts = [self.engine, self.tokenizer, *self.names, *self.parts.values()]
        bytes.fromhex(self.seed + self.adapter)
        return (
            all(isinstance(text, str) for text in texts)
            and bool(self.shards)
            and self.key_tokens > 0 <= self.lookahead_tokens
            and all(family.is_sound and tokens >= self.key_tokens for family, tokens, _ in self.shards)
        )

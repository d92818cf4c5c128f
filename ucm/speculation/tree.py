"""The public face of drafting."""

import inspect
import json
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ucm.base import checks, spelling
from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of, label_bytes, pack_tokens
from ucm.base.owners import owned_key, owner_of
from ucm.base.sizes import GIB, MIB, parse_size
from ucm.speculation import _native, erasure, sources
from ucm.speculation.budget import Budget
from ucm.speculation.drafter import Drafter
from ucm.speculation.planner import StepPlanner
from ucm.speculation.sketch import Embed
from ucm.speculation.tenants import Tenants
from ucm.speculation.weights import Weights

Salt = str | bytes | None

DEFAULT_MAX_BYTES = 256 * MIB
LARGEST_MAX_BYTES = 64 * GIB  # places are numbered in 32 bits

_SHAPES = ("tree", "chain")


class PMRTree:
    """A Partial Matched Retrieval Tree: drafts from the request, earlier responses and documents.

    Each `salt` has a memory of its own. With `path`, they are kept in that folder; `tokenizer`, one of transformers
    or a name, then says what the token ids mean. docs/drafting.md has every option.
    """

    def __init__(
        self,
        shape: str = "tree",
        *,
        max_tokens: int = 32,
        max_bytes: int | str = DEFAULT_MAX_BYTES,
        path: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        adaptive: bool = True,
        remember: bool = True,
        embed: Embed | None = None,
    ) -> None:
        self._branches = checks.one_of("shape", shape, _SHAPES) == "tree"
        self.max_tokens = checks.whole_number("max_tokens", max_tokens, 0, _native.MAX_NODES)
        self._adaptive = checks.switch("adaptive", adaptive)
        if not MIB <= (bound_bytes := parse_size("max_bytes", max_bytes)) <= LARGEST_MAX_BYTES:
            raise InvalidArgumentError(f"max_bytes must be from 1 MiB to 64 GiB, not {max_bytes!r}")
        if embed is not None and not callable(embed):
            raise InvalidArgumentError(f"embed must be a function of token ids, not {embed!r:.60}")
        if path is not None and (not isinstance(path, str | os.PathLike) or not os.fspath(path)):
            raise InvalidArgumentError(f"path must name a folder, not {path!r:.60}")
        if path is not None and tokenizer is None:
            raise InvalidArgumentError("path needs a tokenizer, or a name for it: token ids mean nothing without one")
        self._tokenizer = None if tokenizer is None else _fingerprint(tokenizer)
        folder = None if path is None else Path(path).expanduser().absolute()
        if folder and self._tokenizer:
            erasure.list_folder(folder, self._tokenizer)
        self._tenants = Tenants(folder, bound_bytes, checks.switch("remember", remember))
        self._embed = embed
        self.weights = Weights()
        self._models: dict[str, int] = {}
        self._budgets: dict[Hashable, Budget] = {}

    @classmethod
    def parse(cls, text: str, **defaults: Any) -> "PMRTree":
        """From a shape and NAME=VALUE pairs: "tree,max_tokens=16"."""
        shape, given = spelling.split(text, "tree,max_tokens=16")
        names = [name for name in inspect.signature(cls).parameters if name not in ("shape", "embed")]
        return cls(shape, **defaults | {checks.one_of("option", name, names): value for name, value in given.items()})

    @property
    def size_bytes(self) -> int:
        """What counts against `max_bytes`: the indexes of all tenants, with their room to grow."""
        with self._tenants.lock:
            return self._tenants.size_bytes

    def add(self, documents: Mapping[str, Any], *, salt: Salt = None) -> None:
        """Takes token ids by name: all or, if they do not fit, none. A known name's old text is forgotten."""
        if not isinstance(documents, Mapping):
            raise InvalidArgumentError(f"documents must map names to token ids, not be a {type(documents).__name__}")
        made = []
        for name, token_ids in documents.items():
            tokens = np.frombuffer(pack_tokens(token_ids), np.uint32)
            if not checks.text("a document's name", name) or not len(tokens):
                raise InvalidArgumentError(f"a document needs a name and tokens; {name!r} has {len(tokens)}")
            made.append(sources.document(name, tokens, self._embed))
        with self._tenants.for_command(self._identity(salt)) as tenant:
            self._tenants.check_room(tenant, made)
            tenant.add_documents(made)

    def documents(self, *, salt: Salt = None) -> dict[str, int]:
        """The number of tokens of each."""
        with self._tenants.for_command(self._identity(salt)) as tenant:
            return {source.name: len(source.tokens) for source in tenant.memory.sources() if source.name}

    def forget(self, *names: str, salt: Salt = None) -> None:
        """Removes these documents and every response that quotes one, from memory and from the file."""
        with self._tenants.for_command(self._identity(salt)) as tenant:
            known = {source.name for source in tenant.memory.sources()}
            for name in names:
                if checks.text("a document's name", name) not in known:
                    raise InvalidArgumentError(f"there is no document {name!r} for this salt and tokenizer")
            if names:
                tenant.forget(set(names))

    def clear(self, *, salt: Salt = None) -> None:
        """Forgets all of this tenant's documents and responses."""
        with self._tenants.for_command(self._identity(salt)) as tenant:
            tenant.forget(None)

    def erase_owner(self, owner: int) -> None:
        """For a store's erasure of a salt."""
        self._tenants.erase(owner)

    def new_drafter(self, prompt: list[int], vocabulary: int, salt: Salt, model: str = "") -> Drafter:
        return Drafter(self._tenants, self._identity(salt, model), prompt, vocabulary, self._embed, self.weights)

    def new_planner(self, machine: Hashable, may_branch: bool) -> StepPlanner:
        """Those of one `machine` share what they learn about the cost of steps."""
        budget = self._budgets.setdefault(machine, Budget()) if self._adaptive else None
        return StepPlanner(self.max_tokens, self._branches and may_branch, budget)

    def _identity(self, salt: Salt, model: str = "") -> bytes:
        """With no tokenizer, each model is taken to have its own, and documents to be in the first model's."""
        with self._tenants.lock:
            number = self._models.setdefault(model, len(self._models)) if model else 0
        return owned_key(erasure.identity_of(self._tokenizer or b"model %d" % number, salt), owner_of(salt))


def _fingerprint(tokenizer: Any) -> bytes:
    if isinstance(tokenizer, str) and tokenizer:
        return digest_of(b"name", label_bytes("tokenizer", tokenizer))
    if not hasattr(tokenizer, "get_vocab"):
        raise InvalidArgumentError(f"tokenizer must be a name or have get_vocab(), not be {tokenizer!r:.60}")
    return digest_of(b"vocabulary", json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())

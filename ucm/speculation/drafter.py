"""Drafts for one request."""

from typing import TYPE_CHECKING

import numpy as np

from ucm.speculation import _native, sources
from ucm.speculation.sketch import Embed, sketch
from ucm.speculation.suffix_index import SuffixIndex
from ucm.speculation.tenants import Tenants
from ucm.speculation.weights import Weights

if TYPE_CHECKING:
    from ucm.speculation._native import Own, Remembered

# Nodes of (token, parent, probability that it is accepted), likeliest first. So any start of a draft is a draft too.
# The parent -1 is the request's last token.
Draft = list[tuple[int, int, float]]

_ORDERS = 1, 2, 5
_SPARE_TOKENS = 512
_LEAD_TOKENS = 4  # of the prompt, kept before a response so that its first tokens can be found too
_SKETCHED_TOKENS = 512  # the end of a prompt says most about its answer


class Drafter:
    """It sees only tokens that the model has chosen, and learns from each, whether or not it had been drafted."""

    def __init__(
        self,
        tenants: Tenants,
        identity: bytes,
        prompt: list[int],
        vocabulary: int,
        embed: Embed | None,
        weights: Weights,
    ) -> None:
        tokens = np.array(prompt, np.uint32)
        self.log_likelihood = 0.0
        self._tenants, self._identity = tenants, identity
        self._prompt_tokens = len(prompt)
        self._sketch = sketch(tokens[-_SKETCHED_TOKENS:], embed).tobytes()
        self._constants = bytearray(_native.STATE_BYTES), self._sketch, weights.packed(), len(prompt), vocabulary
        self._text = SuffixIndex(_ORDERS, _SPARE_TOKENS)
        self._text.extend(tokens)
        with tenants.lock:
            self._tenant = tenants.for_request(identity)
            self._forgettings, self._memory = self._tenant.forgettings, self._tenant.memory
            _native.start(self._own(), self._memory.arrays)

    @property
    def length(self) -> int:
        """Of the prompt and all that was committed."""
        return self._text.length

    def commit(self, tokens: list[int]) -> None:
        with self._tenants.lock:
            memory = self._remembered()
            self._text.append_unlinked(tokens)
            self.log_likelihood += _native.commit(self._own(), memory, len(tokens))

    def draft(self, nodes: int, depth: int, least_probability: float, branches: bool) -> Draft:
        with self._tenants.lock:
            return _native.draft(self._own(), self._remembered(), nodes, depth, least_probability, branches)

    def remember(self, answer_tokens: int | None = None) -> None:
        """Keeps the answer for later requests: all that was committed, or only its first tokens."""
        lead = min(_LEAD_TOKENS, self._prompt_tokens)
        tokens = self._text.tokens[self._prompt_tokens - lead :]
        tokens = tokens if answer_tokens is None else tokens[: lead + answer_tokens]
        if len(tokens) > lead + 1:
            response = sources.response(tokens, self._sketch)
            self._tenants.add_response(self._identity, self._tenant, self._forgettings, response)

    def _own(self) -> "Own":
        return self._text.arrays, *self._constants

    def _remembered(self) -> "Remembered":
        if self._memory is not self._tenant.memory:  # the cursors point into one that was replaced
            self._memory = self._tenant.memory
            _native.start(self._own(), self._memory.arrays)
        return self._memory.arrays

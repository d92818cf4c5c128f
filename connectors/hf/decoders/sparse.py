"""Decoding under sparse attention."""

import itertools
import logging
from collections.abc import Callable

import torch

from ucm.attention.plain import LayerTraits
from ucm.base.errors import BlockLostError
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.sampling import Sampler
from ucm.connectors.hf.sequence import Context
from ucm.connectors.hf.tap import TappedCache
from ucm.sparse import Sparse, SparseStats
from ucm.sparse.kv import SparseKV
from ucm.sparse.offload import Offload, check_room
from ucm.sparse.plan import Plan

_log = logging.getLogger(__name__)

_MOST_RECOVERIES = 3  # in one request; a store that loses more is failing


class SparseDecoder:
    """For one prompt. If the store loses a block, the sequence is built again from the blocks before that one."""

    def __init__(
        self,
        context: Context,
        setting: Sparse,
        traits: list[LayerTraits],
        prompt: Prompt,
        sampler: Sampler,
        max_new_tokens: int,
        running: set[object],
    ) -> None:
        self._context = context
        self._sampler = sampler
        self._running = running  # the runner's requests that share a budget
        self._prompt = list(itertools.chain(*prompt))
        self._fed: list[int] = []
        layout, lengths = context.layout, (len(self._prompt), len(self._prompt) + max_new_tokens)
        check_room(context.store, layout.spec, lengths[1])
        self._plan = Plan(setting, traits, layout.spec.block_tokens, *lengths, layout.device)
        self._stats = SparseStats()
        self._kv: SparseKV | None = None
        self._reused_tokens = len(self._prompt)

    def prefill(self, row: int) -> int:
        return self._sampler(self.read_prompt())[0]

    def step(self, last_tokens: list[int]) -> list[list[int]]:
        return [self._sampler(self.feed(last_tokens[0]))]

    def finish(self, results: list[Result]) -> None:
        self._running.discard(self)
        results[0].sparse = self._stats
        if self._kv:
            results[0].reused_tokens, results[0].kv_bytes = self._reused_tokens, self._kv.held_bytes
        self._close()

    def learn(self) -> None:
        """All was stored on the way."""

    def read_prompt(self) -> torch.Tensor:
        self._running.add(self)
        return self._recovering(self._build)

    def feed(self, token: int) -> torch.Tensor:
        self._fed.append(token)
        return self._recovering(lambda: self._step(token))

    def _recovering(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        while True:
            try:
                with torch.inference_mode():
                    return work()
            except BlockLostError as error:
                self._offload.forget_after_loss()
                if self._stats.recoveries == _MOST_RECOVERIES:
                    raise BlockLostError(
                        f"{error}, and computing it again {_MOST_RECOVERIES} times did not help"
                    ) from None
                _log.warning("%s, so it is computed again", str(error))
            self._stats.recoveries += 1
            work = self._build

    def _build(self) -> torch.Tensor:
        self._close()
        context, plan, prompt = self._context, self._plan, self._prompt
        spec = context.layout.spec
        keys = spec.keys(prompt, context.salt) if context.watch.confirm() else []
        self._offload = Offload(context.store, spec, keys, plan.device)
        self._kv = kv = SparseKV(plan, self._offload, self._stats)
        self._cache = TappedCache(len(plan.traits), kv.attend, lambda: kv.seen_tokens)
        kv.start(len(prompt) - 1)  # the last token is computed for its logits
        self._reused_tokens = min(self._reused_tokens, kv.seen_tokens)
        for start in range(kv.seen_tokens, len(prompt), plan.pass_tokens):
            with kv.reading():
                logits = context.model.forward([prompt[start : start + plan.pass_tokens]], self._cache)
                if self._offload.blocks < self._offload.exact_blocks and not context.watch.confirm():
                    self._offload.keep_rest_private()
        kv.end_prompt(len(self._running))
        for token in self._fed:
            logits = self._step(token)
        return logits

    def _step(self, token: int) -> torch.Tensor:
        assert self._kv is not None
        with self._kv.stepping(len(self._running)):
            return self._context.model.forward([[token]], self._cache)

    def _close(self) -> None:
        if self._kv:
            self._kv.close()
            self._kv = None
            vars(self).pop("_cache", None)

"""The saves in flight, and the blocks that they read."""

import itertools
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.block_pool import BlockPool

from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.messages import Blocks, Plan, SaveJob
from ucm.connectors.vllm.shards import KeysByGroup, Shards

_PATIENCE_S = 0.25  # that requests which need memory have with a save that holds it


@dataclass
class PendingSave:
    job: SaveJob
    tokens: range  # empty for recurrent states
    expendable: KeysByGroup  # to be evicted before any prompt's
    reports_left: int
    events: list[Any]  # to publish once it is stored
    needs_hold: bool
    held_since: float | None = None
    is_cancelled: bool = False
    is_whole: bool = True
    refusals: int = 0  # from workers whose weights had changed

    @property
    def page_ids(self) -> list[int]:
        return [page_id for blocks in self.job.groups.values() for page_id in blocks.page_ids]


class Saves:
    """A save's blocks must not be written to before it ends. As a rule its request has them. Otherwise the save
    holds them in vLLM's pool until every worker has reported, or it is cancelled in the step that reuses them.

    vLLM cannot reset its cache while any block is held. So nothing is held sooner than it must be, nor while the
    engine has no request that could take it.
    """

    def __init__(self, pool: BlockPool, shards: Shards, holds_from_start: bool) -> None:
        """`holds_from_start` is for models whose blocks vLLM frees or wipes without telling a connector first."""
        self._pool = pool
        self._shards = shards
        self._holds_from_start = holds_from_start
        self._numbers = itertools.count()
        self._pending: dict[int, PendingSave] = {}
        self._unsent: list[SaveJob] = []
        self._unsent_cancels: list[int] = []
        self._is_idle = True

    def __len__(self) -> int:
        return len(self._pending)

    def add(
        self,
        request_id: str,
        groups: dict[int, Blocks],
        chain: Chain,
        tokens: range,
        events: list[Any],
        expendable: KeysByGroup,
    ) -> None:
        job = SaveJob(next(self._numbers), request_id, groups, chain.origin, chain.owner)
        save = PendingSave(job, tokens, expendable, self._shards.workers, events, self._holds_from_start)
        self._pending[job.number] = save
        self._unsent.append(job)
        self._settle_hold(save)

    def will_store(self, chain: Chain, tokens: range) -> bool:
        """Whether a save in flight has a block of this chain that ends within these tokens, or at their end."""
        for save in self._pending.values():
            end = min(max(tokens.start, save.tokens.start) + self._shards.hit_tokens, save.tokens.stop)
            if not save.is_cancelled and tokens.start < end <= tokens.stop:
                key = chain.keys(end, self._shards.hit_tokens)[-1]
                if any(key in blocks.keys for blocks in save.job.groups.values()):
                    return True
        return False

    def has_any_of(self, request_id: str) -> bool:
        return any(save.job.request_id == request_id for save in self._pending.values())

    def outlive(self, request_id: str) -> None:
        """The request is about to free its blocks."""
        for save in self._pending.values():
            if save.job.request_id == request_id and not save.is_cancelled:
                save.needs_hold = True
                self._settle_hold(save)

    def set_idle(self, is_idle: bool) -> None:
        if is_idle != self._is_idle:
            self._is_idle = is_idle
            for save in self._pending.values():
                self._settle_hold(save)

    def cancel_unheld(self, request_ids: Collection[str]) -> None:
        """These requests have lost their blocks."""
        for save in self._pending.values() if request_ids else []:
            if save.job.request_id in request_ids and not save.needs_hold:
                self._cancel(save)

    def yield_memory(self) -> bool:
        """Cancels the saves that have kept memory for too long. False if none keeps any."""
        keeping = [save for save in self._pending.values() if self._keeps_memory(save)]
        for save in keeping:
            if save.held_since is not None and save.held_since < time.monotonic() - _PATIENCE_S:
                self._cancel(save)
        return bool(keeping)

    def cancel_unsent(self) -> None:
        for job in self._unsent:
            self._cancel(self._pending[job.number])

    def write_into(self, plan: Plan) -> None:
        plan.saves, plan.cancelled_saves = self._unsent, self._unsent_cancels
        self._unsent, self._unsent_cancels = [], []

    def take_refusal(self, number: int) -> None:
        self._pending[number].refusals += 1

    def take_report(self, number: int, is_whole: bool) -> PendingSave | None:
        """Returns the save once all workers are done with it."""
        save = self._pending[number]
        save.reports_left -= 1
        save.is_whole &= is_whole
        if save.reports_left:
            return None
        save.needs_hold = False
        self._settle_hold(save)
        return self._pending.pop(number)

    def _cancel(self, save: PendingSave) -> None:
        """What it holds stays held: a step may write to its new blocks before the workers hear of this."""
        if not save.is_cancelled:
            save.is_cancelled = True
            self._unsent_cancels.append(save.job.number)

    def _keeps_memory(self, save: PendingSave) -> bool:
        return save.held_since is not None and any(self._pool.blocks[n].ref_cnt == 1 for n in save.page_ids)

    def _settle_hold(self, save: PendingSave) -> None:
        is_due = save.needs_hold and not self._is_idle
        if is_due != (save.held_since is not None):
            blocks = [self._pool.blocks[page_id] for page_id in save.page_ids]
            if is_due:
                self._pool.touch(blocks)
            else:
                self._pool.free_blocks(reversed(blocks))  # vLLM then evicts the tail first
            save.held_since = time.monotonic() if is_due else None

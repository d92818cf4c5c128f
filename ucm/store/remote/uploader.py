"""Writes saved blocks to one remote, at that remote's own pace."""

import enum
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ucm.base.arrays import Keys, Mask
from ucm.base.family import Family
from ucm.base.workers import Workers
from ucm.storage_backends.remote import PartlyStoredError, Remote
from ucm.store.local.tiers import Tiers
from ucm.store.remote.guard import Guard
from ucm.store.remote.packing import pack
from ucm.store.remote.searches import stored_in
from ucm.store.remote.values import Format, batches
from ucm.transfer.executors.files import FilesExecutor

_log = logging.getLogger(__name__)

_THREADS = 4
_BATCH_BYTES = 2 << 20
_MAX_BACKLOG_BYTES = 128 << 20  # of this process's memory, for keys that wait or have failed
_BATCH_OVERHEAD_BYTES = 1024


class State(enum.Enum):
    WAITING = enum.auto()
    SENT = enum.auto()  # or nothing is left to send
    FAILED = enum.auto()
    LOST = enum.auto()


@dataclass(eq=False, slots=True)
class Batch:
    family: Family
    keys: Keys
    saved_at: float
    may_be_there: bool = False  # then the remote is asked, and what it lacks becomes `parts`
    parts: list["Batch"] = field(default_factory=list)
    state: State = State.WAITING
    has_failed: bool = False

    @property
    def memory_bytes(self) -> int:
        return _BATCH_OVERHEAD_BYTES + self.keys.nbytes


@dataclass
class _Loss:
    unreported_blocks: int = 0
    saved_at: float = 0.0  # of the latest


class Uploader:
    """The backlog is only keys. Bytes come from the host tier or the disk when it is their turn, so a slow remote
    takes no room from saves. A block that has left both by then is lost to it, and a flush says so."""

    def __init__(self, guard: Guard, form: Format, tiers: Tiers, files: FilesExecutor, patience_s: float) -> None:
        self.progress_at = 0.0
        self._guard = guard
        self._form = form
        self._tiers = tiers
        self._files = files
        self._patience_s = patience_s  # with no progress at all
        self._timeout_s = tiers.settings.save_timeout_s
        self._workers = Workers("upload", _THREADS)
        self._lock = threading.Condition()  # taken under the store's lock, and never the other way round
        self._waiting: dict[Batch, None] = {}  # oldest first, with those being sent
        self._sending: set[Batch] = set()
        self._failed: dict[Batch, None] = {}
        self._losses: dict[Family, _Loss] = {}
        self._backlog_bytes = 0
        self._was_down = False

    @property
    def waiting_batches(self) -> int:
        return len(self._waiting)

    @property
    def lag_s(self) -> float:
        with self._lock:
            oldest = next(iter(self._waiting), None)
        return time.monotonic() - oldest.saved_at if oldest else 0.0

    def add(self, family: Family, keys: Keys) -> list[Batch]:
        return self._add_in_batches(family, keys, time.monotonic())

    def add_if_lacking(self, family: Family, keys: Keys) -> None:
        with self._lock:
            self._admit(Batch(family, keys, time.monotonic(), may_be_there=True))

    def backlog(self, is_wanted: Callable[[Family], bool]) -> Keys:
        with self._lock:
            keys = [batch.keys for batch in (*self._waiting, *self._failed) if is_wanted(batch.family)]
        return np.concatenate([np.zeros((0, 4), np.uint64), *keys])

    def forget(self, is_wanted: Callable[[Family], bool], keys: Keys | None = None) -> None:
        """Of some families, these keys or all. When it returns, none of them is on its way."""
        with self._lock:
            sending = [batch for batch in self._sending if is_wanted(batch.family)]
            self._strike_out(is_wanted, keys)
            self._lock.wait_for(lambda: self._sending.isdisjoint(sending), self._patience_s)
            if keys is None:
                self._losses = {family: loss for family, loss in self._losses.items() if not is_wanted(family)}

    def retry(self, tenant: str | None) -> list[Batch]:
        """Gives the tenant's failed batches another try. Returns all of its batches that are not sent yet."""
        if self._failed:
            self._guard.look_again()
        with self._lock:
            due = [batch for batch in (*self._waiting, *self._failed) if batch.family.belongs_to(None, tenant)]
            if not self._guard.why_down:
                self._queue_again([batch for batch in due if batch.state is State.FAILED])
            return due

    def why_not_sent(self, due: list[Batch], tenant: str | None, since: float | None, deadline: float) -> str | None:
        """Waits for the batches, and takes the tenant's losses as reported."""
        started_at, due, unsent = time.monotonic(), list(due), []
        with self._lock:
            while due:
                left_s = min(deadline, max(started_at, self.progress_at) + self._patience_s) - time.monotonic()
                if due[-1].state is State.WAITING and left_s > 0:
                    self._lock.wait(left_s)
                    continue
                batch = due.pop()
                due += batch.parts
                if batch.state in (State.WAITING, State.FAILED):
                    unsent.append(batch)
            has_lost = self._report_losses(tenant, since)
        reasons = []
        if unsent_blocks := sum(len(batch.keys) for batch in unsent):
            has_failed = any(batch.has_failed for batch in unsent)
            why = self._guard.why_failed if has_failed else "it is too slow"
            reasons.append(f"{unsent_blocks:,} blocks are not on it ({why})")
        if has_lost:
            reasons.append("blocks were evicted here before it could take them")
        return f"cannot flush to {self._guard.name}: {', and '.join(reasons)}" if reasons else None

    def close(self) -> bool:
        with self._lock:
            self._strike_out(lambda _: True, None)
        return self._workers.stop(self._timeout_s)

    def _add_in_batches(self, family: Family, keys: Keys, saved_at: float) -> list[Batch]:
        added = [Batch(family, keys[part], saved_at) for part in batches(len(keys), family.block_bytes, _BATCH_BYTES)]
        with self._lock:
            for batch in added:
                self._admit(batch)
        return added

    def _admit(self, batch: Batch) -> None:
        self._backlog_bytes += batch.memory_bytes
        while self._backlog_bytes > _MAX_BACKLOG_BYTES and self._failed:
            self._give_up(next(iter(self._failed)))
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self._give_up(batch)
        else:
            self._queue(batch)

    def _queue(self, batch: Batch) -> None:
        batch.state = State.WAITING
        self._waiting[batch] = None
        self._workers.start(functools.partial(self._run, batch))

    def _queue_again(self, failed: list[Batch]) -> None:
        for batch in failed:
            del self._failed[batch]
            self._queue(batch)

    def _strike_out(self, is_wanted: Callable[[Family], bool], keys: Keys | None) -> None:
        struck = None if keys is None else _as_set(keys)
        for batch in (*self._waiting, *self._failed):
            if is_wanted(batch.family):
                self._keep_only(batch, batch.keys[:0] if struck is None else _without(batch.keys, struck))
                if not len(batch.keys) and batch not in self._sending:
                    self._end(batch, State.SENT)

    def _keep_only(self, batch: Batch, keys: Keys) -> None:
        self._backlog_bytes -= batch.keys.nbytes - keys.nbytes
        batch.keys = keys

    def _run(self, batch: Batch) -> None:
        with self._lock:
            if batch.state is not State.WAITING:
                return
            self._sending.add(batch)
        state = State.FAILED
        try:
            state = self._ask(batch) if batch.may_be_there else self._send(batch)
        except Exception:
            _log.exception("an upload failed")
        with self._lock:
            self._sending.remove(batch)
            self.progress_at = time.monotonic()
            self._end(batch, state if len(batch.keys) else State.SENT)
            if not self._guard.is_whole:
                self._was_down = True
            elif self._was_down:
                self._was_down = False
                self._queue_again(list(self._failed))
        self._tiers.wake_savers()

    def _ask(self, batch: Batch) -> State:
        keys = batch.keys
        ask = functools.partial(stored_in, [self._form], batch.family, keys)
        if (is_stored := self._guard.attempt(ask, self._timeout_s)) is None:
            return State.FAILED
        with self._lock:
            # If some were struck out meanwhile, the answer is not about the batch's keys any more.
            lacking = keys[~is_stored] if batch.keys is keys else batch.keys
            batch.parts = self._add_in_batches(batch.family, lacking, batch.saved_at)
        return State.SENT

    def _send(self, batch: Batch) -> State:
        if self._guard.why_down:
            return State.FAILED
        keys = batch.keys
        is_here, values = pack(self._tiers, self._files, self._form, batch.family, keys)
        with self._lock:
            if not is_here.all() and batch.keys is keys:
                self._note_loss(batch, int(np.count_nonzero(~is_here)))
                self._keep_only(batch, keys[is_here])
        if not values:
            return State.SENT
        keys = keys[is_here]
        put = functools.partial(_put, self._form.names_of(batch.family, keys), values)
        if (is_stored := self._guard.attempt(put, self._timeout_s, is_write=True)) is None:
            return State.FAILED
        self._tiers.counters.add("remote_bytes_written", int(is_stored.sum()) * len(values[0]))
        with self._lock:
            self._keep_only(batch, _without(batch.keys, _as_set(keys[is_stored])))
        return State.FAILED if len(batch.keys) else State.SENT

    def _end(self, batch: Batch, state: State) -> None:
        self._waiting.pop(batch, None)
        self._failed.pop(batch, None)
        batch.state = state
        if state is State.FAILED:
            self._count_dropped(batch, len(batch.keys))
            self._failed[batch] = None
            batch.has_failed = True
        else:
            self._backlog_bytes -= batch.memory_bytes
        self._lock.notify_all()

    def _give_up(self, batch: Batch) -> None:
        self._note_loss(batch, len(batch.keys))
        self._end(batch, State.LOST)

    def _note_loss(self, batch: Batch, blocks: int) -> None:
        self._count_dropped(batch, blocks)
        loss = self._losses.setdefault(batch.family, _Loss())
        loss.unreported_blocks += blocks
        loss.saved_at = max(loss.saved_at, batch.saved_at)

    def _count_dropped(self, batch: Batch, blocks: int) -> None:
        if not batch.has_failed:
            self._tiers.counters.add("remote_blocks_dropped", blocks)

    def _report_losses(self, tenant: str | None, since: float | None) -> bool:
        losses = [loss for family, loss in self._losses.items() if family.belongs_to(None, tenant)]
        has_lost = any(loss.unreported_blocks if since is None else loss.saved_at >= since for loss in losses)
        for loss in losses:
            loss.unreported_blocks = 0
        return has_lost


def _put(names: list[str], values: list[memoryview], remote: Remote) -> Mask:
    try:
        remote.put(names, values)
    except PartlyStoredError as error:
        return np.array(error.are_stored, np.bool_)
    return np.ones(len(names), np.bool_)


def _as_set(keys: Keys) -> set[bytes]:
    return {key.tobytes() for key in keys}


def _without(keys: Keys, struck: set[bytes]) -> Keys:
    """The same array, if it has none of them."""
    is_kept = np.array([key.tobytes() not in struck for key in keys], np.bool_)
    return keys if is_kept.all() else keys[is_kept]

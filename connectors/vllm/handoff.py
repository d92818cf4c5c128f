"""Holds a prefill server's answer back until another server would find the prompt."""

import logging
import time
from collections.abc import Iterable

from ucm.base.errors import UCMError
from ucm.base.workers import Workers
from ucm.store.save import Save
from ucm.store.store import Store

_log = logging.getLogger(__name__)


class HandOff:
    """A store that fails or hangs costs the other server a recompute, and this one at most `load_timeout_s`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._flusher = Workers("hand-off", 1)
        self._is_flushing = False

    def wait_for(self, saves: Iterable[Save]) -> None:
        runtime = self._store.runtime
        deadline = time.monotonic() + runtime.settings.load_timeout_s
        try:
            for save in saves:
                save.wait(max(0, deadline - time.monotonic()))
            # One that is still running has outlasted its own deadline, so later steps do not wait for that remote.
            if runtime.daemon and runtime.daemon.has_remotes() and not self._is_flushing:
                self._is_flushing = True
                self._flusher.submit(self._flush).result(max(0, deadline - time.monotonic()))
        except (TimeoutError, UCMError) as error:
            _log.warning("a prompt was not handed over whole, so its rest is computed again: %r", error)

    def close(self) -> None:
        self._flusher.stop(0)

    def _flush(self) -> None:
        try:
            self._store.flush()
        finally:
            self._is_flushing = False

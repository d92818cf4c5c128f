"""The store that `ucm.open` returns."""

import atexit
import os
from collections.abc import Callable, Sequence
from typing import Any, overload

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.metrics import Stats, Usage
from ucm.base.owners import named_owner
from ucm.base.settings import Settings, parse_changes, read_settings
from ucm.base.spec import KVSpec
from ucm.store.local.tiers import Sharing
from ucm.store.records import Records
from ucm.store.runtime import Runtime
from ucm.store.source import Daemon
from ucm.store.view import KV, KVView


class Store:
    """A store, embedded or reached through its daemon. Any number of threads may use it."""

    def __init__(self, settings: Settings, daemon: Daemon | None = None, sharing: Sharing | None = None) -> None:
        self.runtime = Runtime(settings, daemon, sharing)
        atexit.register(self.close)

    @overload
    def attach(self, spec: KVSpec, pages: None = None) -> KVView: ...
    @overload
    def attach(self, spec: KVSpec, pages: Sequence[Any]) -> KV: ...
    def attach(self, spec: KVSpec, pages: Any = None) -> KVView:
        """`pages[layer]` is the engine's tensor, [pages, *spec.page_shape(layer)], with any strides."""
        self._check(spec)
        return KVView(self.runtime, spec) if pages is None else KV(self.runtime, spec, pages)

    def records(self, spec: KVSpec, salt: str | bytes | None = None) -> Records:
        self._check(spec)
        return Records(self.runtime, spec, salt)

    def flush(self) -> None:
        """Returns when all committed saves are on the disk and on each remote, or raises DiskError to say why not."""
        self.runtime.check_usable()
        self.runtime.flush(closing=False)

    def clear(self, model: str | None = None, *, salt: str | bytes | None = None) -> int:
        """Deletes all blocks, or one model's or salt's, for good, and cancels their transfers. Returns how many."""
        self.runtime.check_usable()
        if model is not None:
            checks.text("model", model)
        return self.runtime.clear(model, None, None if salt is None else named_owner(salt))

    def usage(self, salt: str | bytes) -> Usage:
        """What is stored under one salt."""
        self.runtime.check_usable()
        return self.runtime.usage(None, None, named_owner(salt))

    def check(self, on_progress: Callable[[int], None] | None = None) -> int:
        """Reads everything on disk, and drops and counts the damaged blocks. Progress comes in bytes."""
        self.runtime.check_usable()
        return sum(source.check(on_progress or (lambda _: None)) for source in self.runtime.sources)

    def configure(self, /, **settings: Any) -> None:
        """Changes policies, sizes or the write budget, here or in the daemon, until it closes. No tier is emptied."""
        self.runtime.check_usable()
        changes = parse_changes(settings)
        for source in reversed(self.runtime.sources):  # a daemon's refusal changes nothing here
            source.configure(changes)

    def stats(self) -> Stats:
        return self.runtime.stats()

    def close(self) -> None:
        """Flushes, and frees the memory and the folders. Loads and uncommitted saves are cancelled."""
        if not self.runtime.refuse_new_work():
            return
        atexit.unregister(self.close)
        try:
            self.runtime.flush(closing=True)
        finally:
            for transfer in self.runtime.transfers():
                transfer.cancel()
            self.runtime.shut_down()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, spec: KVSpec) -> None:
        self.runtime.check_usable()
        if not isinstance(spec, KVSpec):
            raise InvalidArgumentError(f"spec must be a ucm.KVSpec, not {type(spec).__name__}")


def open(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> Store:
    """Opens a store. docs/settings.md lists the keywords; a tier with no size is off.

    with ucm.open(host_size="8GiB", disk_path="/mnt/nvme/ucm", disk_size="1TiB") as store: ...
    """
    return Store(read_settings(settings, config))

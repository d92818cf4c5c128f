"""`ucm.connect`. It imports gRPC only when it is called."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings, read_settings
from ucm.store.store import Store

_DAEMONS_OWN: dict[str, Any] = {"host_size": 0, "disk_size": 0, "disk_path": (), "remote": ()}
_DAEMONS_OWN |= {"disk_write_budget": 0, "trace_file": ""}


def connect(address: str | None = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> Store:
    """The store of the daemon at unix:///PATH or HOST:PORT, or at the `listen` setting, with this process's GPU pool.

    with ucm.connect("unix:///run/ucm.sock", gpu_size=0) as store: ...
    """
    chosen = read_settings(settings, config)
    for name in _DAEMONS_OWN:
        if settings.get(name) is not None and getattr(chosen, name):
            raise InvalidArgumentError(f"{name} is the daemon's setting: give it to `ucm serve`")
    return connect_with(chosen, address)


def connect_with(settings: Settings, address: str | None, revive: Callable[[], object] | None = None) -> Store:
    """`revive` is called, now and then, while the daemon is away."""
    from ucm.daemon.client.link import Link
    from ucm.daemon.client.source import DaemonSource
    from ucm.daemon.protocol.address import parse_address

    settings = replace(settings, **_DAEMONS_OWN)  # so that one file can hold both sides' settings
    if not (settings.token.isascii() and settings.token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII")
    link = Link(
        parse_address("the daemon's address", settings.listen if address is None else address), settings, revive
    )
    try:
        source = DaemonSource(link, settings)
        store = Store(settings, source)
    except BaseException:
        link.close()
        raise
    if settings.gpu_size:
        source.follow_erasures(store.runtime.sources[0])
    return store

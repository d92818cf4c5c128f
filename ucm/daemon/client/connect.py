"""`ucm.connect`. It imports gRPC only when it is called."""

import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings, read_settings
from ucm.base.sizes import format_size
from ucm.store.store import Store

if TYPE_CHECKING:
    from ucm.daemon.client.launch import Keeper

_log = logging.getLogger(__name__)

_DAEMONS_OWN: dict[str, Any] = {"host_size": 0, "disk_size": 0, "disk_path": (), "remote": ()}
_DAEMONS_OWN |= {"disk_write_budget": 0, "trace_file": ""}


def connect(address: str | None = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> Store:
    """The store of the daemon at unix:///PATH or HOST:PORT, or at the `listen` setting, with this process's GPU pool.

    with ucm.connect("unix:///run/ucm.sock", gpu_size=0) as store: ...
    """
    return connect_with(client_settings(settings, config), address)


def client_settings(keywords: dict[str, Any], config: str | os.PathLike[str] | None) -> Settings:
    chosen = read_settings(keywords, config)
    for name in _DAEMONS_OWN:
        if keywords.get(name) is not None and getattr(chosen, name):
            raise InvalidArgumentError(f"{name} is the daemon's setting: give it to `ucm serve`")
    return chosen


def join_or_start(settings: Settings) -> Store:
    """The store of the daemon for these tiers. If that dies, it is started again."""
    from ucm.daemon.client.launch import Keeper

    _check_token(settings)
    keeper = Keeper(settings)
    keeper.prepare()
    address = str(keeper.locate())
    store = connect_with(settings, address, may_be_absent=True, keeper=keeper)
    tiers = store.stats().tiers
    for name, wanted_bytes in (("host", settings.host_size), ("disk", settings.disk_size)):
        size_bytes = tiers[name].capacity_bytes if name in tiers else 0
        if tiers and "quota" not in tiers and abs(size_bytes - wanted_bytes) > wanted_bytes / 8:
            _log.warning("the daemon at %s runs already, with %s_size %s", address, name, format_size(size_bytes))
    return store


def connect_with(
    settings: Settings, address: str | None, may_be_absent: bool = False, keeper: "Keeper | None" = None
) -> Store:
    """With `may_be_absent`, all is a miss until a daemon comes. One that refuses this client is still an error."""
    from ucm.daemon.client.link import Link
    from ucm.daemon.client.source import DaemonSource
    from ucm.daemon.protocol.address import parse_address

    settings = replace(settings, **_DAEMONS_OWN)  # so that one file can hold both sides' settings
    _check_token(settings)
    parsed = parse_address("the daemon's address", settings.listen if address is None else address)
    link = Link(parsed, settings, may_be_absent, keeper)
    try:
        source = DaemonSource(link, settings)
        store = Store(settings, source)
    except BaseException:
        link.close()
        raise
    if settings.gpu_size:
        source.follow_erasures(store.runtime.sources[0])
    return store


def _check_token(settings: Settings) -> None:
    if not (settings.token.isascii() and settings.token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII")

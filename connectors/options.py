"""What a serving engine's connector is given: the store's settings, and a few options beside them."""

import importlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ucm.base import checks
from ucm.base.codec import FORMATS
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings, read_settings
from ucm.daemon.client.connect import client_settings, connect_with, join_or_start
from ucm.daemon.protocol.address import Address, parse_address
from ucm.store.store import Store

_SHARED_OPTIONS = ("address", "config", "weights", "codec")


@dataclass(frozen=True)
class Options:
    address: str | None  # of a daemon that someone else runs
    weights: str | None  # a name for weights that the connector cannot read; it joins the keys
    codec: str | None
    settings: Settings
    _keywords: dict[str, Any]
    _config: str | None

    @classmethod
    def read(cls, given: Mapping[str, Any], own_options: Collection[str]) -> "Options":
        """`own_options` are left to the caller."""
        setting_names = [setting.name for setting in fields(Settings)]
        for name in given:
            checks.one_of("UCM option", name, [*_SHARED_OPTIONS, *own_options, *setting_names])
        address, config, weights, codec = (
            None if given.get(name) is None else checks.text(name, given[name]) for name in _SHARED_OPTIONS
        )
        if codec is not None:
            checks.one_of("codec", codec, FORMATS)
        keywords = {name: value for name, value in given.items() if name in setting_names}
        settings = read_settings(keywords, config)
        if settings.gpu_size:
            raise InvalidArgumentError("remove gpu_size: the engine's own prefix cache is the tier in GPU memory")
        if address is None and settings.disk_path and not settings.disk_size:
            raise InvalidArgumentError("disk_path needs a disk_size")
        if address is None and not (settings.host_size or settings.disk_size or settings.remote or settings.listen):
            raise InvalidArgumentError("give UCM a host_size, a disk_path with a disk_size, or a daemon's address")
        return cls(address, weights or None, codec, settings, keywords, config)

    @property
    def starts_daemon(self) -> bool:
        tiers = self.settings.host_size or self.settings.disk_size or self.settings.remote
        return self.address is None and bool(tiers)

    def connect(self) -> Store:
        """An engine serves without its daemon, and joins it when it comes."""
        if self.starts_daemon:
            return join_or_start(self.settings)
        return connect_with(client_settings(self._keywords, self._config), self.address, may_be_absent=True)

    def find_daemon(self) -> Address:
        """Where it is now, or is expected."""
        if not self.starts_daemon:
            return parse_address("address", self.settings.listen if self.address is None else self.address)
        from ucm.daemon.client.launch import address_for

        return address_for(self.settings)


def check_version(package: str, supported: tuple[str, ...]) -> str:
    """The one of `supported` that the installed version is, or is a patch of."""
    installed = str(importlib.import_module(package).__version__)
    for version in supported:
        if re.match(rf"{re.escape(version)}(?!\d)", installed):
            return version
    raise InvalidArgumentError(
        f"this UCM works with {package} {' and '.join(supported)}, not {installed}: engines change their KV layout "
        f"between versions. Install {package}=={supported[-1]}.*, or a UCM that names your version"
    )

"""Who is calling: tenants and their tokens."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import parse_size
from ucm.base.text_files import read_toml
from ucm.daemon.protocol.address import Address
from ucm.daemon.protocol.messages import RefusalError, require

_TOKEN = re.compile(r"[!-~]{16,512}")
_MAX_NAME_BYTES = 64


class Tenant(NamedTuple):
    name: str
    is_admin: bool = False
    quota_bytes: int | None = None


class Access:
    """With no tenants file and no client certificates, everyone is the nameless administrator."""

    def __init__(self, settings: Settings, address: Address) -> None:
        self.tenants: dict[str, Tenant] = {}
        self._by_token: dict[bytes, Tenant] = {}  # by its hash, so that a lookup's time tells nothing
        self._is_open = not (settings.tenants_file or settings.tls_ca_file)
        if settings.tenants_file:
            read_toml(Path(settings.tenants_file), self._add_tenants)
        if settings.tls_ca_file and not settings.tls_cert_file:
            raise InvalidArgumentError("tls_ca_file needs tls_cert_file and tls_key_file")
        if not address.is_private and (self._is_open or not settings.tls_cert_file):
            raise InvalidArgumentError(
                f"other hosts can reach {address}, so it needs TLS (tls_cert_file, tls_key_file) and either tokens "
                "(tenants_file) or client certificates (tls_ca_file)"
            )

    def identify(self, token: str, certified_name: str | None) -> Tenant:
        if self._is_open:
            return Tenant("", is_admin=True)
        if token and (tenant := self._by_token.get(sha256(token.encode()).digest())):
            return tenant
        if not token and certified_name and len(certified_name.encode()) <= _MAX_NAME_BYTES:
            return self.tenants.get(certified_name, Tenant(certified_name))
        raise RefusalError(grpc.StatusCode.UNAUTHENTICATED, "the token is unknown" if token else "a token is needed")

    def _add_tenants(self, tables: dict[str, Any]) -> None:
        for name, table in tables.items():
            if not isinstance(table, dict) or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
                raise InvalidArgumentError(f"each tenant must be a [table] with a name of 1 to {_MAX_NAME_BYTES} bytes")
            for key in table:
                checks.one_of(f"key of [{name}]", key, ("token", "quota", "admin"))
            if not isinstance(is_admin := table.get("admin", False), bool):
                raise InvalidArgumentError(f"admin of [{name}] must be true or false")
            quota_bytes = parse_size(f"quota of [{name}]", table["quota"]) if "quota" in table else None
            self.tenants[name] = Tenant(name, is_admin, quota_bytes)
            if "token" in table:
                if not isinstance(token := table["token"], str) or not _TOKEN.fullmatch(token):
                    raise InvalidArgumentError(
                        f"the token of [{name}] must be 16 to 512 ASCII characters, with no space"
                    )
                if self._by_token.setdefault(sha256(token.encode()).digest(), self.tenants[name]).name != name:
                    raise InvalidArgumentError(f"[{name}] has the token of another tenant")


class Shares:
    """Keeps any one tenant to a quarter of the daemon's calls or connections."""

    def __init__(self, what: str, total: int) -> None:
        self._what = what
        self._limit = total // 4
        self._lock = threading.Lock()
        self._counts = Counter[str]()

    @contextlib.contextmanager
    def one_of(self, tenant: Tenant) -> Iterator[None]:
        with self._lock:
            has_room = tenant.is_admin or self._counts[tenant.name] < self._limit
            require(
                has_room, f"a tenant may have {self._limit} {self._what} at once", grpc.StatusCode.RESOURCE_EXHAUSTED
            )
            self._counts[tenant.name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts[tenant.name] -= 1

"""Who is calling: the daemon's own user, or a tenant."""

import contextlib
import os
import re
import socket
import ssl
import threading
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import parse_size
from ucm.base.text_files import read_toml
from ucm.daemon.protocol.address import Address, parse_address
from ucm.daemon.protocol.loopback import endpoint, peer_user, user_at
from ucm.daemon.protocol.messages import RefusalError, require

_TOKEN = re.compile(r"[!-~]{16,512}")
_MAX_NAME_BYTES = 64


class Tenant(NamedTuple):
    name: str
    is_admin: bool = False
    quota_bytes: int | None = None


_OWNER = Tenant("", is_admin=True)


class Access:
    """With no tenants file and no client certificates, the only caller is the daemon's user, as administrator."""

    def __init__(self, settings: Settings, address: Address) -> None:
        self.tenants: dict[str, Tenant] = {}
        self._by_token: dict[bytes, Tenant] = {}  # by its hash, so that a lookup's time tells nothing
        self._has_tenants = bool(settings.tenants_file or settings.tls_ca_file)
        if settings.tenants_file:
            read_toml(Path(settings.tenants_file), self._add_tenants)
        if settings.tls_ca_file and not settings.tls_cert_file:
            raise InvalidArgumentError("tls_ca_file needs tls_cert_file and tls_key_file")
        if not address.is_private and not (self._has_tenants and settings.tls_cert_file):
            raise InvalidArgumentError(
                f"other hosts can reach {address}, so it needs TLS (tls_cert_file, tls_key_file) and either tokens "
                "(tenants_file) or client certificates (tls_ca_file)"
            )

    def identify_call(self, context: Any, address: Address) -> Tenant:
        """Of a gRPC call to `address`."""
        if self._has_tenants:
            token = str(dict(context.invocation_metadata()).get("authorization", "")).removeprefix("Bearer ")
            certified = context.auth_context().get("x509_common_name") or [b""]
            return self._tenant_of(token, certified[0].decode(errors="replace"))
        if not address.path:
            _require_own_user(_calling_user(context.peer(), address))
        return _OWNER

    def identify_connection(self, connected: socket.socket, token: str) -> Tenant:
        """On a fast path. A Unix socket has kept other users out already."""
        if self._has_tenants:
            return self._tenant_of(token, _certified_name(connected))
        if connected.family != socket.AF_UNIX:
            _require_own_user(peer_user(connected))
        return _OWNER

    def _tenant_of(self, token: str, certified_name: str | None) -> Tenant:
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


def _require_own_user(user_id: int | None) -> None:
    reason = "this daemon serves only its own user; others need a token from its tenants_file"
    require(user_id == os.geteuid(), reason, grpc.StatusCode.UNAUTHENTICATED)


def _calling_user(peer: str, address: Address) -> int | None:
    """gRPC names the caller's end, as "ipv4:HOST:PORT", but not which of localhost's addresses it reached."""
    if not peer.startswith(("ipv4:", "ipv6:")):
        return None  # the call has ended
    caller = parse_address("the caller", unquote(peer.partition(":")[2]))
    theirs, host = endpoint(caller.host, caller.port), address.host
    if host == "localhost":
        host = "127.0.0.1" if theirs.host.version == 4 else "::1"
    return user_at(theirs, endpoint(host, address.port))


def _certified_name(connected: socket.socket) -> str | None:
    certificate: Any = connected.getpeercert() if isinstance(connected, ssl.SSLSocket) else None
    fields = (field for part in (certificate or {}).get("subject", ()) for field in part)
    return next((value for name, value in fields if name == "commonName"), None)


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

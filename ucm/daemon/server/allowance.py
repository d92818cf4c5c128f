"""How much of a tier hints may take: all of them, one tenant's, and one salt's."""

import threading
import time
from collections import Counter, deque
from typing import NamedTuple

from ucm.base.owners import UNKNOWN_OWNER
from ucm.store.local.tiers import Tiers

_SALT_SHARE = 0.5  # of its tenant's room
_PREFETCH_WINDOW_S = 60


class Party(NamedTuple):
    tenant: str
    owner: int


class Allowance:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._used_bytes = Counter[Party | str | None]()  # by party, by tenant, and by all

    def left_bytes(self, party: Party, tier_bytes: int) -> int:
        share = self._tiers.settings.hint_share
        tenant_bytes = min(tier_bytes, self._tiers.quotas.limits_bytes.get(party.tenant, tier_bytes))
        limits: dict[Party | str | None, float] = {None: share * tier_bytes, party.tenant: share * tenant_bytes}
        if party.owner > UNKNOWN_OWNER:
            limits[party] = _SALT_SHARE * share * tenant_bytes
        return max(0, int(min(limit - self._used_bytes[whose] for whose, limit in limits.items())))

    def charge(self, party: Party, size_bytes: int) -> None:
        for whose in (party, party.tenant, None):
            self._used_bytes[whose] += size_bytes
            if not self._used_bytes[whose]:
                del self._used_bytes[whose]


class PrefetchAllowance:
    """What a hint has brought into host memory counts for a minute, so hints cannot flush that tier."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._lock = threading.Lock()
        self._allowance = Allowance(tiers)
        self._charges: deque[tuple[float, Party, int]] = deque()

    def take(self, party: Party, blocks: int, block_bytes: int) -> int:
        """How many of the blocks may be fetched."""
        with self._lock:
            now = time.monotonic()
            while self._charges and self._charges[0][0] < now - _PREFETCH_WINDOW_S:
                _, whose, size_bytes = self._charges.popleft()
                self._allowance.charge(whose, -size_bytes)
            blocks = min(blocks, self._allowance.left_bytes(party, self._tiers.settings.host_size) // block_bytes)
            if blocks:
                self._allowance.charge(party, blocks * block_bytes)
                self._charges.append((now, party, blocks * block_bytes))
            return blocks

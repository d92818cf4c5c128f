"""UCM: a tiered KV cache for LLM inference.

The names below are public, as are those of the packages that docs/reference.md lists. All other modules are private.
"""

from ucm.base.errors import (
    BlockLostError,
    DaemonError,
    DiskError,
    FolderError,
    InvalidArgumentError,
    StoreClosedError,
    UCMError,
    UnsupportedModelError,
)
from ucm.base.keys import Media
from ucm.base.metrics import PolicyStats, Stats, TierStats, Usage
from ucm.base.spec import KVSpec, LayerGroup
from ucm.base.version import VERSION
from ucm.daemon.client.connect import connect
from ucm.store.load import Load
from ucm.store.records import Records
from ucm.store.save import Save
from ucm.store.store import Store, open
from ucm.store.view import KV, KVView, Pin

__version__ = VERSION

__all__ = [
    "KV",
    "BlockLostError",
    "DaemonError",
    "DiskError",
    "FolderError",
    "InvalidArgumentError",
    "KVSpec",
    "KVView",
    "LayerGroup",
    "Load",
    "Media",
    "Pin",
    "PolicyStats",
    "Records",
    "Save",
    "Stats",
    "Store",
    "StoreClosedError",
    "TierStats",
    "UCMError",
    "UnsupportedModelError",
    "Usage",
    "connect",
    "open",
]

"""Everything that UCM raises on purpose. A fault in a tier during a load or save is a miss, not an error."""


class UCMError(Exception):
    """The base of all errors below."""


class InvalidArgumentError(UCMError, ValueError):
    """A setting, spec, tensor, key, page id or prompt is wrong. Nothing was changed."""


class UnsupportedModelError(InvalidArgumentError):
    """The model keeps state that the connector cannot restore exactly."""


class FolderError(UCMError):
    """The folder is in use, is not a UCM store, is in a newer format, or cannot be opened."""


class DiskError(UCMError, OSError):
    """A flush, delete or clear did not reach the disk, or a remote tier."""


class DaemonError(UCMError, ConnectionError):
    """The daemon cannot start, cannot be reached, or refuses this client."""


class BlockLostError(UCMError):
    """Sparse attention needs every block of its context, and the store keeps losing or refusing one."""


class StoreClosedError(UCMError, RuntimeError):
    """The store was closed, or belongs to the process that this one was forked from."""

"""The guarantee that pages are left alone once a transfer has ended."""

import threading


class Gate:
    """Workers touch an engine's pages only inside `with gate as is_open`, and never block on I/O there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._emptied = threading.Condition(self._lock)
        self._inside = 0
        self.is_open = True

    def __enter__(self) -> bool:
        with self._lock:
            self._inside += 1
            return self.is_open

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside and not self.is_open:
                self._emptied.notify_all()

    def close(self) -> None:
        """Returns when no worker is touching the pages, and none will again."""
        with self._lock:
            self.is_open = False
            self._emptied.wait_for(lambda: not self._inside)

"""A process that is a daemon: its log and its signals."""

import faulthandler
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from ucm.base.settings import Settings
from ucm.daemon.server.succession import Predecessor


def run(settings: Settings, predecessor: Predecessor | None, on_listening: Callable[[], None] = lambda: None) -> None:
    # With these, prometheus_client keeps its values in an engine's folder, which that deletes at its exit.
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    from ucm.daemon.server import daemon  # gRPC does not survive a fork

    faulthandler.enable()  # a crash in native code then leaves its place in the log
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("ucm").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread, since the handler may interrupt the wait while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    daemon.serve(settings, predecessor, stop, on_listening)
    logging.getLogger(__name__).info("stopped")


class _Formatter(logging.Formatter):
    """One line for each record, whatever a client has put into its fields."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname, "message": record.getMessage()} | getattr(
            record, "fields", {}
        )
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields)
        return " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())

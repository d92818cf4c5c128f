"""`ucm serve`."""

import json
import logging
import signal
import threading
from datetime import UTC, datetime

import click

from ucm.cli.options import setting_flags
from ucm.settings import Settings


@click.command()
@setting_flags
def serve(settings: Settings) -> None:
    """Run the daemon: one cache for every engine on this host. SIGTERM or Ctrl-C drains and flushes it."""
    from ucm.daemon import server

    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("ucm").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread, since the handler may interrupt the wait while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    server.serve(settings, stop)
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

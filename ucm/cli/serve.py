"""`ucm serve`."""

import click

from ucm.base.settings import Settings
from ucm.cli.options import setting_flags


@click.command()
@setting_flags
def serve(settings: Settings) -> None:
    """Run the daemon: one cache for every engine on this host. SIGTERM or Ctrl-C drains and flushes it."""
    from ucm.daemon.server import process

    process.run(settings)

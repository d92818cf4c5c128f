"""`ucm serve`."""

import click

from ucm.cli.options import setting_flags
from ucm.settings import Settings


@click.command()
@setting_flags
def serve(settings: Settings) -> None:
    """Run the daemon: one cache for every engine on this host. SIGTERM or Ctrl-C drains and flushes it."""
    from ucm.daemon import process

    process.run(settings)

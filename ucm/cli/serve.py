"""`ucm serve`."""

from dataclasses import replace

import click

from ucm.base.settings import Settings
from ucm.cli.options import setting_flags


@click.command()
@click.option(
    "--replace", "replaces", is_flag=True, help="Take over from the daemon that has these folders or this address."
)
@setting_flags
def serve(settings: Settings, replaces: bool) -> None:
    """Run the daemon: one cache for every engine on this host. SIGTERM or Ctrl-C drains and flushes it."""
    from ucm.daemon.server import process
    from ucm.daemon.server.succession import find_predecessor

    predecessor = find_predecessor(settings) if replaces else None
    if predecessor and not settings.listen:  # its clients look there
        settings = replace(settings, listen=str(predecessor.address))
    process.run(settings, predecessor)

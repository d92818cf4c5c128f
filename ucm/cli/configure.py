"""`ucm configure`."""

import functools
from dataclasses import replace
from typing import Any

import click

from ucm.base.settings import CHANGEABLE, read_settings
from ucm.cli.live import show_live
from ucm.cli.options import add_setting_flags, connect_flag, json_flag
from ucm.daemon.client.connect import connect_with


@click.command()
@connect_flag
@functools.partial(add_setting_flags, names=set(CHANGEABLE) - {"gpu_policy"})
@click.option("--config", metavar="FILE", help="A TOML file with the daemon's address, and a token or certificates.")
@json_flag
def configure(address: str | None, config: str | None, as_json: bool, **flags: Any) -> None:
    """Change a running daemon's policies, sizes or write budget, until it ends. Only these flags are applied."""
    changes = {name: value for name, value in flags.items() if value not in (None, ())}
    if not changes:
        raise click.UsageError("give a setting to change, such as --policy or --host-size")
    with connect_with(replace(read_settings({}, config), gpu_size=0, transport="stream"), address) as store:
        store.configure(**changes)
        show_live(store, watch=False, as_json=as_json)

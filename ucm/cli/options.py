"""Flags that several commands share."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from ucm.base.errors import DaemonError
from ucm.base.settings import LISTS, Settings, cache_home, read_settings
from ucm.base.sizes import GIB
from ucm.cli import command_line
from ucm.daemon.client.connect import connect_with
from ucm.daemon.protocol.finding import find_daemon
from ucm.storage_backends.nvme.folder import explained
from ucm.storage_backends.nvme.survey import region_bytes
from ucm.storage_backends.remote import without_secrets
from ucm.store.store import Store

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULT_DISK_BYTES = 4 * GIB
# By the end of a setting's name.
_METAVARS = {"size": "SIZE", "budget": "SIZE", "path": "FOLDER", "per_s": "RATE", "_s": "SECONDS", "file": "FILE"}
_METAVARS |= {"remote": "URL", "group": "GROUP", "mode": "MODE", "": "VALUE"}

Command = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
connect_flag = click.option("--connect", "address", metavar="ADDRESS", help="Use the store of this daemon.")


def salt_flag(meaning: str) -> Callable[[Command], Command]:
    def hidden(_context: click.Context, _option: click.Parameter, salt: str | None) -> str | None:
        command_line.hide([salt or ""])
        return salt

    return click.option("--salt", help=meaning, callback=hidden)


def setting_flags(command: Command) -> Command:
    """Adds a flag for each setting, and hands the command their result as `settings`."""

    @functools.wraps(command)
    def with_settings(config: str | None, folders: tuple[str, ...] = (), **arguments: Any) -> None:
        given = {setting.name: arguments.pop(setting.name) for setting in fields(Settings)}
        command_line.hide([given["token"], *(url for url in given["remote"] if without_secrets(url) != url)])
        if folders and arguments.get("address") is not None:
            raise click.UsageError("give a FOLDER or --connect, and not both")
        given["disk_path"] = [*folders, *given["disk_path"]] or None
        given |= {name: given[name] or None for name in LISTS}
        command(settings=read_settings(given, config), **arguments)

    add_setting_flags(with_settings, [setting.name for setting in fields(Settings)])
    return click.option("--config", metavar="FILE", help="A TOML file of settings.")(with_settings)


def add_setting_flags(command: Command, names: Collection[str]) -> Command:
    for setting in reversed([setting for setting in fields(Settings) if setting.name in names]):
        flag, meaning = "--" + setting.name.replace("_", "-"), setting.metadata["meaning"]
        metavar = next(metavar for end, metavar in _METAVARS.items() if setting.name.endswith(end))
        click.option(flag, metavar=metavar, multiple=setting.name in LISTS, help=meaning)(command)
    return command


def model_flags(command: Command) -> Command:
    dtypes = click.Choice(["float32", "bfloat16", "float16"])
    click.option("--dtype", type=dtypes, default="float32", help="Of the weights and the KV.")(command)
    click.option("--device", default="cpu", help="Where the model runs: cpu, cuda or cuda:N.")(command)
    return click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")(command)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder that is deleted afterwards. Not under /tmp by default, since that is often memory."""
    parent = parent or cache_home()
    with explained(parent):
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="ucm-scratch-", dir=parent)
    with scratch as path:
        yield Path(path)


def store_folders(settings: Settings) -> tuple[Path, ...]:
    return settings.disk_path or (cache_home() / "store",)


def daemon_of_folders(settings: Settings) -> str:
    """The address of the daemon that holds the folders which the settings name."""
    if not (address := find_daemon(settings.disk_path)):
        raise DaemonError(f"no daemon holds {' or '.join(map(str, settings.disk_path))}")
    return str(address)


def open_store(settings: Settings, address: str | None) -> Store:
    return connect_with(settings, address) if address else Store(_with_default_store(settings))


def _with_default_store(settings: Settings) -> Settings:
    """A command's process is short, so it needs a disk tier unless it was given another."""
    if not (settings.disk_path or settings.disk_size) and (settings.host_size or settings.gpu_size or settings.remote):
        return settings
    if settings.disk_path and not settings.disk_size:
        # A guess could be smaller than what the folder holds, and would evict the rest.
        raise click.UsageError("--disk-path needs --disk-size")
    folders = store_folders(settings)
    held_bytes = sum(region_bytes(path) for path in folders if path.is_dir())
    # An earlier run may have had a larger size. The index takes a little too.
    kept_bytes = max(_DEFAULT_DISK_BYTES, held_bytes + held_bytes // 64)
    return replace(settings, disk_path=folders, disk_size=settings.disk_size or kept_bytes)

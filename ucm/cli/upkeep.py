"""The commands that look after a store's folders: stat, check and clear."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click

from ucm.base.owners import named_owner
from ucm.base.settings import Settings
from ucm.base.sizes import MAX_SIZE_BYTES, MIB, format_size
from ucm.cli import salts
from ucm.cli.live import show_live
from ucm.cli.options import connect_flag, daemon_of_folders, json_flag, salt_flag, setting_flags, store_folders
from ucm.daemon.client.connect import connect_with
from ucm.daemon.protocol.finding import find_daemon
from ucm.report.terminal import print_json, print_table, progress
from ucm.storage_backends.nvme.survey import existing_identity, region_bytes, survey
from ucm.storage_backends.remote import as_visitor
from ucm.store.store import Store

_folders_argument = click.argument("folders", nargs=-1, metavar="[FOLDER]...")


@click.command()
@_folders_argument
@connect_flag
@click.option("--watch", is_flag=True, help="Show a daemon's figures anew every second, until Ctrl-C.")
@salt_flag("Show only what is stored under this cache_salt.")
@json_flag
@setting_flags
def stat(settings: Settings, address: str | None, watch: bool, salt: str | None, as_json: bool) -> None:
    """Show what a store holds. It may be in use."""
    if salt is not None:
        if watch:
            raise click.UsageError("give --watch or --salt, and not both")
        _stat_salt(settings, address, salt, as_json)
        return
    if watch and settings.disk_path and address is None and not settings.listen:
        address = daemon_of_folders(settings)
    if watch or _names_a_daemon(settings, address):
        with connect_with(replace(settings, gpu_size=0, transport="stream"), address) as store:
            show_live(store, watch, as_json)
        return
    paths = store_folders(settings)
    for path in paths:
        existing_identity(path)
    with progress("Reading headers", sum(map(region_bytes, paths))) as advance:
        surveys = {str(path): survey(path, advance) for path in paths}
    blocks = sum((found.blocks_by_model for found in surveys.values()), Counter[str]())
    sizes = sum((found.bytes_by_model for found in surveys.values()), Counter[str]())
    if as_json:
        folders = {
            path: {name: getattr(found, name) for name in ("format_version", "regions", "file_bytes", "key_ids")}
            for path, found in surveys.items()
        }
        models = {model: {"blocks": blocks[model], "kv_bytes": sizes[model]} for model in sorted(blocks)}
        print_json({"blocks": blocks.total(), "kv_bytes": sizes.total(), "models": models, "folders": folders})
        return
    print_table(
        ["Folder", "Format", "Regions", "On disk"],
        [[path, s.format_version, s.regions, format_size(s.file_bytes)] for path, s in surveys.items()],
    )
    for name, found in surveys.items():
        for key_id in found.key_ids:
            click.echo(f"{name} is encrypted with the key whose id is {key_id}.")
    click.echo()
    rows = [[model, f"{blocks[model]:,}", format_size(sizes[model])] for model in sorted(blocks)]
    print_table(["Model", "Blocks", "KV"], [*rows, ["All", f"{blocks.total():,}", format_size(sizes.total())]])


@click.command()
@_folders_argument
@connect_flag
@json_flag
@setting_flags
def check(settings: Settings, address: str | None, as_json: bool) -> None:
    """Verify every block, drop the damaged ones, and rewrite the headers and the index.

    The exit status is 0 for a sound store, and 1 if blocks were damaged; the store is then sound again.
    """
    with open_as_it_is(settings, address) as store:
        disk = None if store.runtime.daemon else store.stats().tiers["disk"]
        with progress("Verifying", disk.used_bytes if disk else None) as advance:
            damaged = store.check(advance)
        stats = store.stats()
    damaged = damaged if disk is None else stats.counters["damaged_blocks"]  # with those that opening found
    if as_json:
        print_json({"blocks": stats.blocks, "damaged_blocks": damaged, "unreachable_bytes": stats.unreachable_bytes})
    else:
        click.echo(f"Intact blocks: {stats.blocks:,}. Damaged and dropped: {damaged:,}.")
        if stats.unreachable_bytes:
            size = format_size(stats.unreachable_bytes)
            click.echo(f"{size} will hit again once the missing blocks before them are saved anew.")
    sys.exit(1 if damaged else 0)


@click.command()
@_folders_argument
@connect_flag
@click.option("--model", help="Delete only this model's blocks, by the name that `ucm stat` shows.")
@click.option("--tenant", help="Delete only this tenant's blocks. Through a daemon, that needs an administrator.")
@salt_flag("Delete only what was stored under this cache_salt, with its drafts.")
@click.option(
    "--drafts",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    help="With --salt, a folder of drafts that no engine of this user has used here.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Only a terminal is ever asked.")
@json_flag
@setting_flags
def clear(
    settings: Settings,
    address: str | None,
    model: str | None,
    tenant: str | None,
    salt: str | None,
    drafts: tuple[Path, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Delete a store's blocks for good: all tenants' that you may, in its folders and in each remote.

    The exit status is 1 if nothing is stored under the name given to --model, --tenant or --salt.
    """
    if salt is not None:
        named_owner(salt)
        with open_as_it_is(settings, holder_of(settings, address), with_remotes=True) as store:
            salts.erase(store, salt, model, tenant, drafts, yes, as_json)
    if drafts:
        raise click.UsageError("--drafts needs --salt")
    with open_as_it_is(settings, address, with_remotes=True) as store:
        before = store.stats().bytes_by_model
        if not yes and sys.stdin.isatty():
            click.confirm("Delete the blocks for good?", abort=True, err=True)
        with progress("Deleting"):
            deleted = store.runtime.clear(model, tenant)
        size_bytes = max(0, sum(before.values()) - sum(store.stats().bytes_by_model.values()))
    is_unknown = not deleted and (model is not None or tenant is not None)
    if as_json:
        stored = {"stored_models": sorted(before)} if is_unknown else {}
        print_json({"deleted_blocks": deleted, "deleted_bytes": size_bytes} | stored)
    elif is_unknown:
        click.echo(_nothing_under(model, tenant, sorted(before)))
    else:
        click.echo(f"Deleted blocks: {deleted:,} ({format_size(size_bytes)}).")
    sys.exit(1 if is_unknown else 0)


def holder_of(settings: Settings, address: str | None) -> str | None:
    """The address that was given, or else that of a daemon which holds the store's folders."""
    if _names_a_daemon(settings, address) or (settings.remote and not settings.disk_path):
        return address
    found = find_daemon(store_folders(settings))
    return str(found) if found else None


def _stat_salt(settings: Settings, address: str | None, salt: str, as_json: bool) -> None:
    if not _names_a_daemon(settings, address := holder_of(settings, address)):
        salts.show_usage(salts.usage_of_folders(store_folders(settings), salt), as_json)
        return
    with open_as_it_is(settings, address) as store:
        salts.show_usage(store.usage(salt), as_json)


def _nothing_under(model: str | None, tenant: str | None, stored_models: list[str]) -> str:
    if tenant is None:
        missing = f"No model is called {model!r} here"
    elif model is None:
        missing = f"The tenant {tenant!r} has no blocks here"
    else:
        missing = f"The tenant {tenant!r} has no model called {model!r} here"
    names = ", ".join(map(repr, stored_models)) or "none"
    return f"{missing}, so nothing was deleted. Stored models: {names}."


def _names_a_daemon(settings: Settings, address: str | None) -> bool:
    return address is not None or bool(settings.listen and not settings.disk_path)


def open_as_it_is(settings: Settings, address: str | None, with_remotes: bool = False) -> Store:
    """With no budget, so that looking at a store evicts nothing."""
    if _names_a_daemon(settings, address):
        return connect_with(replace(settings, gpu_size=0, transport="stream"), address)
    remotes = tuple(map(as_visitor, settings.remote)) if with_remotes else ()
    bare = replace(settings, gpu_size=0, host_size=0, disk_size=0, staging_size=MIB, remote=remotes, trace_file="")
    if remotes and not settings.disk_path:
        return Store(bare)
    paths = store_folders(settings)
    for path in paths:
        existing_identity(path)
    with progress("Opening"):
        return Store(replace(bare, disk_path=paths, disk_size=MAX_SIZE_BYTES))

"""`ucm stat --salt` and `ucm clear --salt`: one customer's share of a store."""

import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from ucm.base.metrics import Usage
from ucm.base.owners import UNKNOWN_OWNER, named_owner
from ucm.base.sizes import format_size
from ucm.report.terminal import print_json, print_table, progress
from ucm.speculation.erasure import erase_salt
from ucm.storage_backends.nvme.survey import survey
from ucm.store.store import Store


def usage_of_folders(paths: tuple[Path, ...], salt: str) -> Usage:
    """From their headers, so the store may be in use."""
    own = [survey(path, lambda _: None, named_owner(salt)) for path in paths]
    ownerless_bytes = sum(survey(path, lambda _: None, UNKNOWN_OWNER).bytes_by_model.total() for path in paths)
    sizes = sum((found.bytes_by_model for found in own), Counter[str]())
    blocks = sum(found.blocks_by_model.total() for found in own)
    return Usage(blocks, dict(sizes), {"disk": sizes.total()} if blocks else {}, ownerless_bytes)


def show_usage(usage: Usage, as_json: bool) -> None:
    size_bytes = sum(usage.bytes_by_model.values())
    if as_json:
        print_json({"kv_bytes": size_bytes} | asdict(usage))
        return
    click.echo(f"The salt has {usage.blocks:,} blocks ({format_size(size_bytes)}) on this host.")
    for heading, sizes in (("Model", usage.bytes_by_model), ("Tier", usage.bytes_by_tier)):
        if sizes:
            click.echo()
            print_table([heading, "KV"], [[name, format_size(size)] for name, size in sorted(sizes.items())])
    if usage.ownerless_bytes:
        click.echo(f"\n{format_size(usage.ownerless_bytes)} name no owner, and go with the next erasure of any salt.")


def erase(
    store: Store, salt: str, model: str | None, tenant: str | None, drafts: tuple[Path, ...], yes: bool, as_json: bool
) -> None:
    owner = named_owner(salt)
    usage = store.runtime.usage(model, tenant, owner)
    size_bytes, ownerless = sum(usage.bytes_by_model.values()), format_size(usage.ownerless_bytes)
    if not yes and sys.stdin.isatty():
        others = f", and {ownerless} that name no owner," if usage.ownerless_bytes else ""
        click.confirm(f"Delete the salt's {format_size(size_bytes)}{others} for good?", abort=True, err=True)
    with progress("Deleting"):
        try:
            draft_files = erase_salt(salt, drafts) if model is None else 0
        finally:  # a folder that fails does not spare the blocks
            blocks = store.runtime.clear(model, tenant, owner)
    # Blocks that name no owner go with a mistyped salt too, so they say nothing of it.
    was_found = bool(usage.blocks or draft_files or (blocks and not usage.ownerless_bytes))
    if as_json:
        sizes = {"deleted_bytes": size_bytes, "ownerless_bytes": usage.ownerless_bytes}
        print_json({"deleted_blocks": blocks, **sizes, "deleted_draft_files": draft_files})
    elif was_found:
        size = format_size(size_bytes)
        click.echo(f"Deleted blocks: {blocks:,} ({size} on this host). Draft files: {draft_files:,}.")
    else:
        click.echo("Nothing is stored under that salt here. Check its spelling.")
    if usage.ownerless_bytes and not as_json:
        click.echo(f"Also deleted: {ownerless} of blocks that named no owner, and so may have been this salt's.")
    sys.exit(0 if was_found else 1)

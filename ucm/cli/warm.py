"""`ucm warm`: readies documents for chunk reuse."""

import logging
from pathlib import Path

import click

from ucm.base.settings import Settings
from ucm.cli.documents import read_documents
from ucm.cli.options import connect_flag, json_flag, model_flags, open_store, setting_flags
from ucm.connectors import models
from ucm.report.terminal import print_json, printable

_log = logging.getLogger(__name__)


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False), metavar="PATH...")
@model_flags
@click.option("--salt", help="Share the chunks only with calls that give the same text here.")
@connect_flag
@json_flag
@setting_flags
def warm(
    settings: Settings,
    paths: tuple[Path, ...],
    model: str,
    device: str,
    dtype: str,
    salt: str | None,
    address: str | None,
    as_json: bool,
) -> None:
    """Store the KV of each text file in these files and folders, for `ucm generate --reuse`.

    With no tier given, the store is 4 GiB in ~/.cache/ucm/store. Status 1 means that it could not keep them all.
    """
    if settings.host_size and not (settings.disk_size or settings.remote or address):
        raise click.UsageError("host memory ends with this command: give --disk-size or --connect")
    documents = list(read_documents(paths))
    with open_store(settings, address) as store:
        tokenizer, loaded = models.load_tokenizer(model), models.load_model(model, device, dtype)

        from ucm.connectors.hf import Runner
        from ucm.reuse import ChunkReuse
        from ucm.reuse.chunks import Chunks

        runner = Runner(loaded, store, reuse=ChunkReuse())
        spec, lead_in = runner.spec, runner.wrapped.lead_in
        least, most = spec.block_tokens, min(models.most_tokens(loaded), runner.wrapped.reusable_tokens - len(lead_in))
        chunks, computed_tokens = [], 0
        for path, text in documents:
            if models.is_far_past(tokenizer, [text], most):
                _log.warning(
                    "skipped: %s has over %d tokens, not %d to %d", printable(str(path)), 2 * most, least, most
                )
            elif least <= len(tokens := models.chunk_tokens(tokenizer, text)) <= most:
                chunks.append(tokens)
                computed_tokens += runner.store_chunks([tokens], salt=salt)
            else:
                _log.warning("skipped: %s has %d tokens, not %d to %d", printable(str(path)), len(tokens), least, most)
        if not chunks:
            raise click.UsageError("no document could be stored")
        store.flush()
        kept = sum(map(Chunks(store, spec, salt, lead_in).outlasts_process, chunks))
    if as_json:
        print_json({"documents": len(chunks), "stored_documents": kept, "computed_tokens": computed_tokens})
    else:
        click.echo(f"{kept:,} of {len(chunks):,} documents are stored; {computed_tokens:,} tokens were computed.")
    if kept < len(chunks):
        raise click.ClickException("the store is too small to keep them all")

"""`ucm warm`: stores KV before users come. Either a running server reads prompts, or this process reads documents."""

import logging
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from ucm.base.settings import Settings, parse_seconds
from ucm.cli.documents import read_documents
from ucm.cli.options import connect_flag, json_flag, model_flags, open_store, salt_flag, setting_flags
from ucm.cli.requests import read_requests
from ucm.cli.warm_server import Server, as_sent, warm_server
from ucm.connectors import models
from ucm.report.terminal import print_json, printable

_log = logging.getLogger(__name__)


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False), metavar="PATH...")
@click.option("--server", metavar="URL", help="Send the prompts in the files through this vLLM or SGLang server.")
@click.option("--raw", is_flag=True, help="With --server, send plain text as it is, and not as a user's message.")
@click.option("--pin-s", metavar="SECONDS", help="With --server, have vLLM pin each prompt for this long.")
@click.option("--concurrency", type=click.IntRange(1, 256), default=4, help="With --server, requests at a time.")
@model_flags
@salt_flag("Share the KV only with calls that give the same text here.")
@connect_flag
@json_flag
@setting_flags
def warm(
    settings: Settings,
    paths: tuple[Path, ...],
    server: str | None,
    raw: bool,
    pin_s: str | None,
    concurrency: int,
    model: str,
    device: str,
    dtype: str,
    salt: str | None,
    address: str | None,
    as_json: bool,
) -> None:
    """With --server, send files of prompts through it: JSON Lines of requests, or one prompt on each line.

    Without, store each text file in these files and folders as a chunk, for `ucm generate --reuse`. With no tier given,
    that store is 4 GiB in ~/.cache/ucm/store. Status 1 means that not all were taken.
    """
    if server is None:
        if raw or pin_s:
            raise click.UsageError("--raw and --pin-s need --server")
        _store_chunks(settings, paths, model, device, dtype, salt, address, as_json)
        return
    engine, seconds = Server(server), parse_seconds("--pin-s", pin_s) if pin_s else 0
    requests = [as_sent(request, raw, salt, seconds) for path in paths for request in read_requests(path)]
    is_named = click.get_current_context().get_parameter_source("model") is not ParameterSource.DEFAULT
    warmed = warm_server(engine, requests, model if is_named else None, concurrency)
    if as_json:
        print_json(warmed._asdict())
    else:
        taken = warmed.prompts - warmed.failed_prompts
        click.echo(f"The server read {taken:,} of {warmed.prompts:,} prompts, with {warmed.prompt_tokens:,} tokens.")
    sys.exit(1 if warmed.failed_prompts else 0)


def _store_chunks(
    settings: Settings,
    paths: tuple[Path, ...],
    model: str,
    device: str,
    dtype: str,
    salt: str | None,
    address: str | None,
    as_json: bool,
) -> None:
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

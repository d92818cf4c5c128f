"""`ucm draft`: the documents that drafts are taken from."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from ucm.base.settings import cache_home
from ucm.base.sizes import format_size
from ucm.cli.documents import absolute, read_documents
from ucm.cli.options import DEFAULT_MODEL, Command, json_flag, salt_flag
from ucm.connectors import models
from ucm.report.terminal import print_json, print_table
from ucm.speculation import PMRTree
from ucm.speculation.tree import DEFAULT_MAX_BYTES, LARGEST_MAX_BYTES


def tree_for_command(setting: str, model: str) -> PMRTree:
    """A command's process is short, so its memory is on disk unless the setting says `path=none`."""
    PMRTree.parse(setting, tokenizer=model)  # refuses a wrong one before anything is downloaded
    return PMRTree.parse(setting, path=_default_folder(), tokenizer=models.load_tokenizer(model))


def _index_flags(command: Command) -> Command:
    salt_flag("The tenant, as in `ucm generate`.")(command)
    click.option("--path", metavar="FOLDER", help="Of the index.  [default: ~/.cache/ucm/drafts]")(command)
    click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder. Only its tokenizer is read.")(command)
    return json_flag(command)


@click.group()
def draft() -> None:
    """Look after the documents that `ucm generate --draft` and vLLM draft from."""


@draft.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--max-bytes", default=format_size(DEFAULT_MAX_BYTES), metavar="SIZE", help="The bound of the index.")
@_index_flags
def add(paths: tuple[Path, ...], max_bytes: str, model: str, path: str | None, salt: str | None, as_json: bool) -> None:
    """Index text files, and folders of them. A file that has changed takes the place of its old text."""
    tree, tokenizer = _open(model, path, max_bytes)
    documents = {str(document.path): _tokens(tokenizer, document.text) for document in read_documents(paths)}
    if not documents:
        raise click.UsageError("none of the files holds text")
    tree.add(documents, salt=salt)
    _report("added", {name: len(tokens) for name, tokens in documents.items()}, as_json)


@draft.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@click.option("--all", "everything", is_flag=True, help="All of the tenant's documents and responses.")
@_index_flags
def forget(
    paths: tuple[Path, ...], everything: bool, model: str, path: str | None, salt: str | None, as_json: bool
) -> None:
    """Remove files or folders from the index, with every response that quotes them. They need not exist any more."""
    if everything == bool(paths):
        raise click.UsageError("name the documents to forget, or give --all")
    tree, _ = _open(model, path)
    known = tree.documents(salt=salt)
    chosen = dict(known) if everything else {}
    for given in paths:
        if not (names := [name for name in known if name == str(given) or Path(name).is_relative_to(absolute(given))]):
            raise click.UsageError(
                f"{given} is not indexed for this salt and tokenizer; `ucm draft list` shows what is"
            )
        chosen |= {name: known[name] for name in names}
    if everything:
        tree.clear(salt=salt)
    else:
        tree.forget(*chosen, salt=salt)
    _report("forgot", chosen, as_json)


@draft.command("list")
@_index_flags
def list_documents(model: str, path: str | None, salt: str | None, as_json: bool) -> None:
    """Show the documents, and the size of the index."""
    tree, _ = _open(model, path)
    documents = tree.documents(salt=salt)
    if as_json:
        print_json({"documents": documents, "size_bytes": tree.size_bytes})
        return
    if documents:
        print_table(["Document", "Tokens"], [(name, f"{tokens:,}") for name, tokens in documents.items()])
    click.echo(f"{_counted(documents)}; with the responses, the index takes {format_size(tree.size_bytes)}")


def _tokens(tokenizer: Any, text: str) -> Any:
    """An odd token where two pieces meet only ends a draft."""
    return np.concatenate([np.array(piece, np.uint32) for piece in models.tokens_in_pieces(tokenizer, text)])


def _open(model: str, path: str | None, max_bytes: int | str = LARGEST_MAX_BYTES) -> tuple[PMRTree, Any]:
    tokenizer = models.load_tokenizer(model)
    return PMRTree(
        path=_default_folder() if path is None else path, tokenizer=tokenizer, max_bytes=max_bytes
    ), tokenizer


def _default_folder() -> Path:
    return cache_home() / "drafts"


def _report(verb: str, documents: dict[str, int], as_json: bool) -> None:
    if as_json:
        print_json({"documents": documents})
    else:
        click.echo(f"{verb} {_counted(documents)}")


def _counted(documents: dict[str, int]) -> str:
    return f"{len(documents):,} document{'s' * (len(documents) != 1)} of {sum(documents.values()):,} tokens"

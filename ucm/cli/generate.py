"""`ucm generate`: one answer from a real model, through the cache."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ucm.base.settings import Settings
from ucm.base.sizes import MIB, format_size
from ucm.base.text_files import read_text
from ucm.cli.draft import tree_for_command
from ucm.cli.options import connect_flag, json_flag, model_flags, open_store, salt_flag, setting_flags
from ucm.connectors import models
from ucm.report.terminal import print_json, printable

_MAX_TEXT_BYTES = 16 * MIB
_MAX_CONTEXT_CHARACTERS = 64 * MIB  # of all files: more than any model takes


@click.command()
@click.argument("prompt", required=False, metavar="PROMPT")
@click.option(
    "--context",
    "context_files",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Text to put before the prompt. It may be given several times.",
)
@model_flags
@click.option("--max-new-tokens", default=128, type=click.IntRange(min=1))
@click.option("--temperature", type=float, help="Sample. Without it, --top-k or --top-p, decoding is greedy.")
@click.option("--top-k", type=int)
@click.option("--top-p", type=float)
@click.option("--seed", type=int)
@salt_flag("Share KV only with calls that give the same text here.")
@click.option("--raw", is_flag=True, help="Do not wrap the text in the model's chat template.")
@click.option(
    "--compress",
    metavar="SETTING",
    help="Compress the context before the prompt is read: a method, format or preset with any NAME=VALUE, such as "
    "kvzip,ratio=0.75; or a TOML file with settings for each model.",
)
@click.option(
    "--sparse",
    metavar="SETTING",
    help="Leave the KV in the store, and read only some of it in each step: gsa, quest or mean with any NAME=VALUE, "
    "such as gsa,keep=0.25.",
)
@click.option(
    "--reuse",
    metavar="SETTING",
    help="Reuse the KV of each --context at any position: adaptive or another method with any NAME=VALUE, such as "
    "adaptive,recompute=0.3. `ucm warm` stores documents in advance.",
)
@click.option(
    "--draft",
    is_flag=False,
    flag_value="tree",
    metavar="[SETTING]",
    help="Decode faster by drafting from the prompt, earlier answers and the documents of `ucm draft add`: tree or "
    "chain with any NAME=VALUE, such as tree,max_tokens=16. Answers are kept in ~/.cache/ucm/drafts.",
)
@connect_flag
@json_flag
@setting_flags
def generate(
    settings: Settings,
    prompt: str | None,
    context_files: tuple[Path, ...],
    model: str,
    device: str,
    dtype: str,
    raw: bool,
    compress: str | None,
    sparse: str | None,
    reuse: str | None,
    draft: str | None,
    address: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer PROMPT, which is read from standard input if it is "-". A second run reuses the first one's KV.

    With no tier given, the store is 4 GiB in ~/.cache/ucm/store.
    """
    if prompt is None and draft and draft.partition(",")[0].lower() not in ("tree", "chain"):
        prompt, draft = draft, "tree"  # a bare --draft stood before it
    if prompt is None:
        raise click.UsageError("Missing argument 'PROMPT'.")
    prompt = read_text(Path("/dev/stdin"), _MAX_TEXT_BYTES) if prompt == "-" else prompt
    if not prompt.strip():
        raise click.UsageError("PROMPT is empty")
    if any("\ud800" <= char <= "\udfff" for char in prompt):  # how Python shows bytes that it cannot decode
        raise click.UsageError("PROMPT is not UTF-8 text")
    contexts = _read_contexts(context_files)
    settings_of_runner = _runner_options(model, compress, sparse, reuse, draft)
    setting = settings_of_runner["compress"]
    with open_store(settings, address) as store:
        tokenizer, limit = models.load_tokenizer(model), models.most_tokens(models.load_config(model))
        if models.is_far_past(tokenizer, [*contexts, prompt], limit):
            raise click.UsageError(f"the prompt has over {2 * limit:,} tokens, and the model takes {limit:,}")
        parts = _parts(tokenizer, contexts, prompt, not raw, settings_of_runner)
        if (tokens := sum(map(len, parts))) > limit:
            raise click.UsageError(f"the prompt has {tokens:,} tokens, and the model takes {limit:,}")
        loaded = models.load_model(model, device, dtype)

        from ucm.connectors.hf import Runner

        runner = Runner(loaded, store, **settings_of_runner)
        result = runner.generate(parts, on_token=None if as_json else _printer(tokenizer), **options)
    if as_json:
        answer = tokenizer.decode(result.tokens, skip_special_tokens=True)
        figures = {name: value for name, value in asdict(result).items() if name != "log_probs" and value is not None}
        print_json({"text": answer, "prompt_tokens": tokens} | figures)
    else:
        click.echo()
        reused = f"{result.reused_tokens:,} of {tokens:,} prompt tokens reused"
        reused += f"; {format_size(result.kv_bytes)} of KV held" if setting or result.sparse else ""
        reused += f"; {result.sparse.pool_hit_ratio:.0%} of chosen blocks were resident" if result.sparse else ""
        reused += f"; {result.reuse.computed_share:.0%} of the prefill was computed" if result.reuse else ""
        reused += f"; {result.draft.tokens_per_pass:.1f} tokens a pass" if result.draft else ""
        click.echo(f"[{reused}; first token after {result.ttft_s:.2f} s]", err=True)


def _read_contexts(paths: tuple[Path, ...]) -> list[str]:
    contexts, characters = [], 0
    for path in paths:
        if not (text := read_text(path, _MAX_TEXT_BYTES).strip()):
            raise click.UsageError(f"{path} is empty")
        if (characters := characters + len(text)) > _MAX_CONTEXT_CHARACTERS:
            raise click.UsageError(f"the contexts have over {_MAX_CONTEXT_CHARACTERS:,} characters")
        contexts.append(text)
    return contexts


def _runner_options(
    model: str, compress: str | None, sparse: str | None, reuse: str | None, draft: str | None
) -> dict[str, Any]:
    from ucm.reuse import ChunkReuse
    from ucm.sparse import Sparse

    return {
        "compress": None if compress is None else _compression(compress, model),
        "sparse": None if sparse is None else Sparse.parse(sparse),
        "reuse": None if reuse is None else ChunkReuse.parse(reuse),
        "draft": None if draft is None else tree_for_command(draft, model),
    }


def _parts(tokenizer: Any, contexts: list[str], prompt: str, as_chat: bool, options: dict[str, Any]) -> list[list[int]]:
    if options["reuse"] and contexts:
        return models.chunked_prompt(tokenizer, contexts, prompt, as_chat)
    tokens = models.prompt_tokens(tokenizer, "\n\n".join([*contexts, prompt]), as_chat)
    if not (options["compress"] and contexts):
        return [tokens]
    # The contexts end where their tokens depend on what follows.
    alone = models.prompt_tokens(tokenizer, "\n\n".join(contexts), as_chat)
    shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, tokens, alone)))
    return [tokens[:shared], tokens[shared:]]


def _compression(given: str, model: str) -> Any:
    from ucm.compression import Compress

    if not given.lower().endswith(".toml"):
        return Compress.parse(given)
    if (setting := Compress.from_file(given, model)) is None:
        raise click.UsageError(f'no table in {given} matches {model}; an empty ["*"] leaves other models exact')
    return setting


def _printer(tokenizer: Any) -> Callable[[int], None]:
    tokens: list[int] = []
    shown = 0

    def show(token: int) -> None:
        nonlocal shown
        tokens.append(token)
        # A character may take several tokens, and reads as U+FFFD until its last.
        text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
        click.echo(printable(text[shown:], keep="\n\t"), nl=False)
        shown = len(text)

    return show

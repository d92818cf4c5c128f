"""`ucm explain`: how far a prompt hits, and why no further."""

import functools
import itertools
import operator
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import click

from ucm.base.errors import InvalidArgumentError
from ucm.base.misses import Cause
from ucm.base.recipe import Recipe
from ucm.base.settings import Settings
from ucm.cli.options import connect_flag, json_flag, salt_flag, setting_flags
from ucm.cli.requests import Request, read_requests
from ucm.cli.upkeep import holder_of, open_as_it_is
from ucm.connectors import models
from ucm.report.terminal import print_json, print_table, printable
from ucm.store import explanation
from ucm.store.explanation import Span, hit_tokens
from ucm.store.runtime import Runtime

_SHOWN_TOKENS = 12
_MOST_TOKENS = 1 << 21
_FILE_NAME = re.compile(r"\S+\.(json|jsonl|txt)", re.IGNORECASE)
_MEANINGS = {
    Cause.NEVER_SEEN: "never seen",
    Cause.OTHER_MODEL: "stored for another model or setting",
    Cause.EVICTED: "evicted",
    Cause.EXPIRED: "expired",
    Cause.DAMAGED: "damaged, and dropped",
    Cause.STORE_AWAY: "not here, and a remote is away",
    Cause.TOO_SHORT: "too short for a block",
}


class _Reading(NamedTuple):
    """One request, as one engine would take it."""

    recipe: Recipe
    tokenizer: Any
    tokens: list[int]
    salt: str | None
    spans: list[Span]

    def text(self, start: int, stop: int) -> str:
        tokens = self.tokens[max(0, start) : stop]
        return str(self.tokenizer.decode(tokens)) if self.tokenizer else " ".join(map(str, tokens))


@click.command()
@click.argument("prompts", nargs=-1, required=True, metavar="PROMPT [OTHER]")
@click.option("--model", help="As requests or `ucm stat` name it.  [default: the one that was last used]")
@salt_flag("The cache_salt, for a prompt that has none.")
@click.option("--tokenizer", help="A hub name or a folder.  [default: the engine's own]")
@connect_flag
@json_flag
@setting_flags
def explain(
    settings: Settings,
    prompts: tuple[str, ...],
    model: str | None,
    salt: str | None,
    tokenizer: str | None,
    address: str | None,
    as_json: bool,
) -> None:
    """Say how far a prompt hits, in which tier, and why no further. With two, also say where they part.

    Each is text, or a file with text or with the JSON of a request. Nothing is loaded or stored.
    """
    requests = [request for given in prompts for request in _requests_in(given)]
    if len(requests) > 2:
        raise click.UsageError(f"give one prompt or two, and not {len(requests)}; put quotes around each")
    with open_as_it_is(settings, holder_of(settings, address), with_remotes=True) as store:
        if not (recipes := store.runtime.recipes()):
            raise InvalidArgumentError("no engine has used this store yet, so nothing says how its keys are made")
        requests = [{"model": model, "cache_salt": salt} | request for request in requests]
        readings = [_read(store.runtime, recipes, request, tokenizer) for request in requests]
        report: dict[str, Any] = {"prompts": [_report(store.runtime, recipes, each) for each in readings]}
    if len(readings) == 2:
        report["comparison"] = _comparison(*readings)
    if as_json:
        print_json(report)
        return
    for number, own in enumerate(report["prompts"]):
        _show("The prompt" if len(readings) == 1 else ("The first prompt", "The second prompt")[number], own)
    if len(readings) == 2:
        _show_comparison(report["comparison"])


def _requests_in(given: str) -> list[Request]:
    if given == "-":
        return read_requests(Path("/dev/stdin"), is_one_text=True)
    if os.path.isfile(given) or _FILE_NAME.fullmatch(given):
        return read_requests(Path(given), is_one_text=True)
    if not given.strip():
        raise click.UsageError("PROMPT is empty")
    return [{"text": given}]


def _read(runtime: Runtime, recipes: list[Recipe], request: Request, tokenizer_name: str | None) -> _Reading:
    name = request["model"]
    recipe = next((each for each in recipes if name in (None, each.model, *each.names)), None)
    if recipe is None:
        known = ", ".join(dict.fromkeys(repr(each.names[0]) for each in recipes))
        raise InvalidArgumentError(f"no engine has used this store for the model {name!r}; it knows {known}")
    tokenizer, salt = None, request["cache_salt"]
    if tokenizer_name or not isinstance(request.get("prompt"), list):
        tokenizer = _tokenizer(tokenizer_name or recipe.tokenizer)
    forms = [request]
    if "text" in request:  # it was sent in one of two ways
        chat = (
            [{"messages": [{"role": "user", "content": request["text"]}]}]
            if tokenizer and tokenizer.chat_template
            else []
        )
        forms = [*chat, {"prompt": request["text"]}]
    readings = []
    for form in forms:
        tokens = _tokens(tokenizer, form)
        readings.append(_Reading(recipe, tokenizer, tokens, salt, explanation.explain(runtime, recipe, tokens, salt)))
    return max(readings, key=_known_tokens)


def _known_tokens(reading: _Reading) -> int:
    unknown = Cause.NEVER_SEEN.label, Cause.TOO_SHORT.label
    return sum(span.stop - span.start for span in reading.spans if span.cause not in unknown)


@functools.cache
def _tokenizer(name: str) -> Any:
    try:
        return models.load_tokenizer(name)
    except models.ModelUnavailableError as error:
        raise InvalidArgumentError(f"{error}. Name the engine's tokenizer with --tokenizer") from error


def _tokens(tokenizer: Any, request: Request) -> list[int]:
    if "messages" in request:
        text, adds_marks = models.chat_text(tokenizer, request), False
    elif isinstance(text := request["prompt"], list):
        return text
    else:
        adds_marks = True
    if models.is_far_past(tokenizer, [text], _MOST_TOKENS // 2):
        raise InvalidArgumentError(f"a prompt may have {_MOST_TOKENS:,} tokens")
    return list(tokenizer.encode(text, add_special_tokens=request.get("add_special_tokens", adds_marks), verbose=False))


def _report(runtime: Runtime, recipes: list[Recipe], reading: _Reading) -> dict[str, Any]:
    recipe, spans, hit = reading.recipe, reading.spans, hit_tokens(reading.spans)
    elsewhere = []
    for other in recipes:
        its_hit = hit_tokens(explanation.explain(runtime, other, reading.tokens, reading.salt))
        if its_hit > hit:
            spans = explanation.blame_other_model(spans, its_hit)
            differences = explanation.differences(recipe, other)
            elsewhere.append({"model": other.names[0], "hit_tokens": its_hit, "differences": differences})
    return {
        "engine": recipe.engine,
        "model": recipe.names[0],
        "tokens": len(reading.tokens),
        "hit_tokens": hit,
        "spans": [span._asdict() for span in spans],
        "last_hit_text": reading.text(hit - _SHOWN_TOKENS, hit),
        "first_missed_text": reading.text(hit, hit + _SHOWN_TOKENS),
        "stored_elsewhere": elsewhere,
    }


def _comparison(first: _Reading, second: _Reading) -> dict[str, Any]:
    shared = sum(itertools.takewhile(bool, map(operator.eq, first.tokens, second.tokens)))
    differences = explanation.differences(first.recipe, second.recipe)
    if (first.salt or None) != (second.salt or None):  # a salt is a secret
        differences["cache_salt"] = "one" if first.salt else "none", "another" if second.salt else "none"
    return {
        "shared_tokens": shared,
        "shared_text": first.text(shared - _SHOWN_TOKENS, shared),
        "first_text": first.text(shared, shared + _SHOWN_TOKENS),
        "second_text": second.text(shared, shared + _SHOWN_TOKENS),
        "differences": differences,
    }


def _show(title: str, report: dict[str, Any]) -> None:
    reader = printable(f"{report['model']} in {report['engine']}")
    click.echo(f"{title} has {report['tokens']:,} tokens for {reader}, of which {report['hit_tokens']:,} hit.\n")
    rows = []
    for span in report["spans"]:
        result = f"hit: {span['tier']}" if span["tier"] else f"miss: {_MEANINGS[Cause[span['cause'].upper()]]}"
        rows.append([f"{span['start']:,} to {span['stop'] - 1:,}", result])
    print_table(["Tokens", "Result"], rows)
    click.echo()
    if 0 < report["hit_tokens"] < report["tokens"]:
        click.echo(f"The hit ends between {report['last_hit_text']!r} and {report['first_missed_text']!r}.\n")
    for other in report["stored_elsewhere"]:
        click.echo(f"{other['hit_tokens']:,} tokens are stored for {printable(other['model'])}, whose keys differ:\n")
        _show_differences(["Here", "There"], other["differences"])


def _show_comparison(report: dict[str, Any]) -> None:
    if report["first_text"] or report["second_text"]:
        click.echo(f"They part after {report['shared_tokens']:,} tokens:\n")
        texts = {"Both": "shared_text", "First": "first_text", "Second": "second_text"}
        print_table(None, [[label, repr(report[name])] for label, name in texts.items()])
        click.echo()
    else:
        click.echo("They have the same tokens.\n")
    if report["differences"]:
        click.echo("They share no block, since their keys differ:\n")
        _show_differences(["First", "Second"], report["differences"])


def _show_differences(headings: list[str], differences: dict[str, tuple[str, str]]) -> None:
    print_table(["Part of the key", *headings], [[name, *values] for name, values in differences.items()])
    click.echo()

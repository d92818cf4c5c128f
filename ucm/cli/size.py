"""The command that says how much memory a model's KV cache takes."""

from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

import click

from ucm.base.codec import FORMATS
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import format_size, parse_size
from ucm.cli.options import json_flag
from ucm.planner.accelerators import Accelerator, find_accelerator
from ucm.planner.models import ModelShape, read_model
from ucm.planner.models.config import MAX_LAYERS
from ucm.planner.models.serving import Footprint, Serving, sequences_that_fit, stage_footprints
from ucm.planner.models.shape import KV_DTYPE_BITS, MAX_RANKS, kv_dtype_name
from ucm.planner.models.stored import Stored, stored_for
from ucm.planner.numbers import parse_count
from ucm.report.terminal import print_json, print_table, printable


@click.command()
@click.argument("config")
@click.option("--tokens", metavar="N", help="The sequence's length; 128k is 131,072.  [default: the model's limit]")
@click.option("--kv-dtype", default="bf16", metavar="DTYPE", help=f"One of {', '.join(KV_DTYPE_BITS)}.")
@click.option("--compression", default="0", metavar="RATIO", help="The fraction of tokens removed, such as 0.5.")
@click.option("--block-tokens", default="16", metavar="N", help="The engine's block size.")
@click.option("--tp", default="1", metavar="N", help="Tensor-parallel ranks.")
@click.option("--pp", default="1", metavar="N", help="Pipeline stages.")
@click.option("--codec", type=click.Choice(list(FORMATS), False), help="The lossy codec that the store uses.")
@click.option("--draft-layers", default="0", metavar="N", help="Those of an EAGLE or MTP head, which are stored too.")
@click.option("--accelerator", metavar="NAME", help="Count the sequences that fit on h100, mi300x, ascend-910b, ...")
@click.option("--memory-fraction", default="0.9", metavar="RATIO", help="The share of its memory for weights and KV.")
@click.option("--weight-size", metavar="SIZE", help="The size of the weights, if you know it better.")
@json_flag
def size(
    config: str,
    tokens: str | None,
    kv_dtype: str,
    compression: str,
    block_tokens: str,
    tp: str,
    pp: str,
    codec: str | None,
    draft_layers: str,
    accelerator: str | None,
    memory_fraction: str,
    weight_size: str | None,
    as_json: bool,
) -> None:
    """Work out the KV bytes of one sequence. CONFIG is a config.json, a model's folder or a hub name."""
    serving = Serving(
        kv_dtype=kv_dtype_name(kv_dtype),
        compression=_ratio("--compression", compression, excluded=1),
        block_tokens=parse_count("--block-tokens", block_tokens, low=1),
        tp=parse_count("--tp", tp, 1, MAX_RANKS),
        pp=parse_count("--pp", pp, 1, MAX_RANKS),
    )
    usable = _ratio("--memory-fraction", memory_fraction, excluded=0)
    part = None if accelerator is None else find_accelerator(accelerator)
    model = read_model(config)
    if weight_size is not None:
        model = replace(model, weight_bytes=parse_size("--weight-size", weight_size), weight_source="given")
    length = model.max_tokens if tokens is None else parse_count("--tokens", tokens, low=1)
    if length is None:
        raise click.UsageError("the config states no context length, so give --tokens")
    stages = stage_footprints(model, length, serving)
    stored = stored_for(
        model,
        tp=serving.tp,
        kv_dtype=serving.kv_dtype,
        codec=codec,
        block_tokens=serving.block_tokens,
        draft_layers=parse_count("--draft-layers", draft_layers, 0, MAX_LAYERS),
    )
    report = _report(model, length, serving, stages, stored)
    report["accelerator"] = part and _fit(model, stages, serving.tp, part, usable)
    if as_json:
        print_json(report)
    else:
        _show(report)


def _ratio(name: str, text: str, excluded: int) -> Fraction:
    number = text.strip()
    try:
        # Through the shortest decimal form, so that 0.1 is exactly a tenth.
        ratio = Fraction(repr(float(number.removesuffix("%")))) / (100 if number.endswith("%") else 1)
    except ValueError:
        ratio = Fraction(-1)
    if not 0 <= ratio <= 1 or ratio == excluded:
        raise InvalidArgumentError(f"{name} must lie between 0 and 1 and not be {excluded}, but is {text!r:.60}")
    return ratio


def _report(
    model: ModelShape, tokens: int, serving: Serving, stages: list[Footprint], stored: Stored
) -> dict[str, Any]:
    (whole,) = stage_footprints(model, tokens, replace(serving, tp=1, pp=1))
    notes = list(model.notes)
    if model.max_tokens and tokens > model.max_tokens:
        notes.append(f"The config states a context of only {model.max_tokens:,} tokens.")
    return {
        "model": model.name,
        "model_type": model.model_type,
        "tokens": tokens,
        **asdict(serving),
        "compression": float(serving.compression),
        "kv_bytes": whole.kv_bytes,
        "paging_waste_bytes": whole.paged_bytes - whole.kv_bytes,
        "stored_bytes": whole.stored_bytes,
        "stored_bytes_per_token": model.stored_bytes_per_token(serving.kv_dtype),
        "state_bytes": whole.state_bytes,
        "indexer_bytes": whole.indexer_bytes,
        "kv_bytes_per_rank": max(stage.kv_bytes for stage in stages),
        "kv_bytes_all_ranks": serving.tp * sum(stage.kv_bytes for stage in stages),
        "stored_bytes_all_ranks": stored.copies * sum(stage.stored_bytes for stage in stages),
        "store": _store(stored, tokens, serving),
        "groups": [{"layers": count, **asdict(cache)} for cache, count in model.caches.items()],
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "weight_bytes": model.weight_bytes,
        "weight_source": model.weight_source,
        "notes": notes,
    }


def _store(stored: Stored, tokens: int, serving: Serving) -> dict[str, Any]:
    if stored.saves_answers and not any(pages.window_blocks for pages in stored.pages):
        tokens = serving.kept_tokens(tokens)  # vLLM compresses only a model whose layers all keep every token
    return {
        "block_tokens": stored.block_tokens,
        "bytes_per_token": stored.bytes_per_token,
        "bytes_per_prompt_end": stored.bytes_per_prompt_end,
        "saved_bytes": stored.saved_bytes(tokens),
        "read_bytes": int(stored.read_bytes(tokens)),
        "link_bytes": int(stored.link_bytes(tokens)),
    }


def _fit(model: ModelShape, stages: list[Footprint], tp: int, part: Accelerator, usable: Fraction) -> dict[str, Any]:
    usable_bytes, sequences = int(part.memory_bytes * usable), None
    if model.weight_bytes is not None and any(stage.memory_bytes for stage in stages):
        sequences = sequences_that_fit(stages, model.weight_bytes, usable_bytes, tp)
    return {"name": part.name, "count": tp * len(stages), "usable_bytes": usable_bytes, "sequences": sequences}


def _show(report: dict[str, Any]) -> None:
    removed = f", {report['compression']:.0%} removed" if report["compression"] else ""
    click.echo(printable(f"{report['model']}: {report['tokens']:,} tokens in {report['kv_dtype']}{removed}"))
    if report["groups"]:
        click.echo()
        print_table(["Layers", "Attention", "Kept for each token"], map(_group_row, report["groups"]))
    click.echo()
    print_table(None, _rows(report))
    for note in report["notes"]:
        click.echo(printable(note))


def _group_row(group: dict[str, Any]) -> list[object]:
    window = f", {group['window']:,} tokens" if group["window"] else ""
    pool = f", 1 entry for {group['pool_tokens']:,} tokens" if group["pool_tokens"] > 1 else ""
    heads = f"{group['kv_heads']} x ({group['key_dim']} + {group['value_dim']})"
    return [
        group["layers"],
        group["kind"] + window + pool,
        f"latent of {group['latent_dim']}" if group["latent_dim"] else heads,
    ]


def _rows(report: dict[str, Any]) -> list[list[str]]:
    def row(label: str, key: str, remark: str) -> list[str]:
        return [label, "unknown" if report[key] is None else format_size(report[key]), remark]

    rows = [
        row("Live KV", "kv_bytes", f"{report['kv_bytes']:,} bytes"),
        row("Paging waste", "paging_waste_bytes", f"in blocks of {report['block_tokens']:,} tokens"),
    ]
    for label, key in (("Recurrent state", "state_bytes"), ("Indexer cache", "indexer_bytes")):
        if report[key] != 0:
            rows.append(row(label, key, "besides the KV"))
    if report["tp"] * report["pp"] > 1:
        rows.append(row("Live KV, fullest rank", "kv_bytes_per_rank", f"TP {report['tp']}, PP {report['pp']}"))
        rows.append(row("Live KV, all ranks", "kv_bytes_all_ranks", "with what is replicated"))
    store = report["store"]
    rows.append(
        ["Stored KV", format_size(store["saved_bytes"]), f"in whole blocks of {store['block_tokens']:,} tokens"]
    )
    on_each_link = f"{format_size(store['link_bytes'])} to each rank" if report["tp"] > 1 else ""
    rows.append(["Read by a hit", format_size(store["read_bytes"]), on_each_link])
    source, total, active = report["weight_source"], report["parameters"], report["active_parameters"]
    remark = {"unknown": "give --weight-size", "estimate": "an estimate", "given": "as given"}.get(source, "measured")
    remark += f"; {total / 1e9:.3g}B parameters" if total else ""
    remark += f", {active / 1e9:.3g}B active" if active != total else ""
    rows.append(row("Weights", "weight_bytes", remark))
    if fit := report["accelerator"]:
        where = f"on {fit['count']} x {fit['name']}, using {format_size(fit['usable_bytes'])} of each"
        rows.append(["Sequences that fit", "unknown" if fit["sequences"] is None else f"{fit['sequences']:,}", where])
    return rows

"""`ucm stat` of a running daemon."""

import contextlib
import json
import time
from dataclasses import asdict

import click

from ucm.base.metrics import Stats
from ucm.base.sizes import format_size
from ucm.report.terminal import print_json, print_table
from ucm.store.store import Store

_EVERY_S = 1.0


def show_live(store: Store, watch: bool, as_json: bool) -> None:
    """With `watch` and `as_json`, each second's figures are one line."""
    if not watch:
        print_json(asdict(store.stats())) if as_json else _show(store.stats(), None)
        return
    last = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            stats = store.stats()
            if as_json:
                click.echo(json.dumps(asdict(stats)))
            else:
                click.clear()
                _show(stats, last)
            last = stats
            time.sleep(_EVERY_S)


def _show(stats: Stats, last: Stats | None) -> None:
    tiers = [
        [name, f"{t.blocks:,}", format_size(t.used_bytes), format_size(t.capacity_bytes)]
        for name, t in stats.tiers.items()
    ]
    counters = [
        [name, f"{value:,}", f"{max(0, value - last.counters.get(name, 0)) / _EVERY_S:,.0f}/s" if last else ""]
        for name, value in sorted(stats.counters.items())
        if value
    ]
    policies = [
        [
            name,
            p.policy if p.ranking == p.policy else f"{p.policy}, now {p.ranking}",
            f"{p.hit_blocks / p.requested_blocks:.1%}" if p.requested_blocks else "",
            ", ".join(f"{shadow} {ratio:.1%}" for shadow, ratio in p.shadow_hit_ratios.items()),
        ]
        for name, p in stats.policies.items()
    ]
    for headings, rows in [
        (["Path", "In use"], [list(pair) for pair in stats.io_paths.items()]),
        (["Tier", "Blocks", "Used", "Size"], tiers),
        (["Tier", "Policy", "Hits", "Shadows, lately"], policies),
        (["Model", "KV"], [[model, format_size(size)] for model, size in sorted(stats.bytes_by_model.items())]),
        (["Counter", "Total", ""], counters),
    ]:
        if rows:
            print_table(headings, rows)
            click.echo()

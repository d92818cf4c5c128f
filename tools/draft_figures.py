"""What drafting gains: tokens a pass against the peers, an ablation, wall time, and the index at scale.

python tools/draft_figures.py passes|ablation|time|batches|scale [--model FOLDER] [--device cuda]

`passes` and `scale` also measure Arctic if it is installed:
pip install nanobind==2.9.2 wheel cmake ninja grpcio-tools
pip install --no-deps --no-build-isolation arctic-inference==0.3.0
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import draft_scale
import draft_timing
import draft_workloads as workloads
from draft_replay import Arctic, Contender, Ours, PromptLookup, replay

from ucm.cli.options import DEFAULT_MODEL
from ucm.connectors import models
from ucm.report.terminal import print_table
from ucm.speculation import PMRTree
from ucm.speculation.weights import Weights

Cases = dict[str, list[workloads.Case]]
Documents = dict[str, list[int]]

_CAP = 32
_ARCTIC_FLOOR = 0.1
_IDLE_REQUESTS = 3000


def ours(documents: Documents, weights: Weights | None = None, floor: float = 0.0, **options: object) -> Ours:
    (tree := PMRTree(adaptive=False, **options)).add(documents)
    return Ours(tree, weights, floor)


def compare(contenders: dict[str, Callable[[], Contender]], cases: Cases) -> None:
    """Each contender starts each kind with nothing but the documents."""
    rows = []
    for name, make in contenders.items():
        tallies = [replay(make(), own) for own in cases.values()]
        rows.append(
            [name, *(f"{each.tokens / each.passes:.2f} ({each.drafted / each.passes:.0f})" for each in tallies)]
        )
    print_table(["Tokens a pass (drafted)", *(f"{kind}, {len(own)}" for kind, own in cases.items())], rows)


def compare_after_change(
    contenders: dict[str, Callable[[], Ours]], steps: list[workloads.Case], tokenizer: Any
) -> None:
    """Half the agent's steps are remembered in an outdated format, and grow old. The other half is measured."""
    old, new = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    texts = [tokenizer.decode(answer).replace("arguments", "args").replace("max_lines", "limit") for _, answer in old]
    rows = []
    for name, make in contenders.items():
        contender = make()
        replay(contender, [case._replace(answer=tokenizer.encode(text)) for case, text in zip(old, texts, strict=True)])
        replay(contender, [workloads.Case([0], [0, 0, 0])] * _IDLE_REQUESTS)
        tally = replay(contender, new)
        rows.append([name, f"{tally.tokens / tally.passes:.2f}"])
    print_table(["Tokens a pass", "agent steps after a change of format"], rows)


def peers(documents: Documents, has_arctic: bool) -> dict[str, Callable[[], Contender]]:
    contenders: dict[str, Callable[[], Contender]] = {}
    for cap in (10, _CAP):
        contenders[f"prompt lookup, {cap}"] = lambda cap=cap: PromptLookup(cap)
        eager = {"max_spec_factor": float(cap), "min_token_prob": 0.0}
        arctic = {"defaults": {}, "eager chain": eager, "eager tree": eager | {"use_tree_spec": True}}
        for name, options in arctic.items() if has_arctic else ():
            contenders[f"Arctic, {cap}, {name}"] = lambda cap=cap, options=options: Arctic(
                documents, max_spec_tokens=cap, **options
            )
        contenders[f"PMR chain, {cap}"] = lambda cap=cap: ours(documents, shape="chain", max_tokens=cap)
        contenders[f"PMR tree, {cap}"] = lambda cap=cap: ours(documents, max_tokens=cap)
        contenders[f"PMR tree, {cap}, p > {_ARCTIC_FLOOR}"] = lambda cap=cap: ours(
            documents, floor=_ARCTIC_FLOOR, max_tokens=cap
        )
    return contenders


def ablations(documents: Documents) -> dict[str, Callable[[], Ours]]:
    never = -100.0
    changes = {
        "the request": {"prompt": never, "answer": never},
        "earlier responses": {"response": never},
        "frequency": {"frequency": 0.0},
        "recency": {"recency": 0.0, "nearness": 0.0},
        "similarity": {"similarity": 0.0},
        "partial matches": {"credit": 0.0},
        "rejected pairs": {"rejection_rate": 0.0},
        "swaps": {"swap_rate": 0.0},
        "trust": {"trust_rate": 0.0},
    }
    unranked = changes["frequency"] | changes["recency"] | changes["similarity"] | changes["trust"]
    changes["the fine ranking"] = unranked | dict.fromkeys(("answer", "response", "document"), Weights().prompt)
    return {
        "all": lambda: ours(documents),
        "without branches": lambda: ours(documents, shape="chain"),
        "without documents": lambda: ours({}),
        "without documents and the request": lambda: ours({}, Weights()._replace(**changes["the request"])),
        **{
            f"without {name}": lambda change=change: ours(documents, Weights()._replace(**change))
            for name, change in changes.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=["passes", "ablation", "time", "batches", "scale"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--answers", type=Path, default=Path("build/draft-answers"), help="Where they are kept.")
    parser.add_argument("--half", choices=workloads.HALVES, default=workloads.HALVES[0])
    parser.add_argument("--kinds", nargs="+", choices=workloads.KINDS, default=list(workloads.KINDS))
    parser.add_argument("--prompts", type=int, default=workloads.PROMPTS, help="Of each kind.")
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS, help="The most that are timed.")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 4, 8, 16, 32], help="Of the batches.")
    parser.add_argument("--also", nargs="+", choices=draft_timing.CONTROLS, default=[], help="Runners to time.")
    options = parser.parse_args()
    everything = workloads.load_cases(options.model, options.half, options.answers)
    cases = {kind: everything[kind][: options.prompts] for kind in options.kinds}
    tokenizer, has_arctic = models.load_tokenizer(options.model), bool(importlib.util.find_spec("arctic_inference"))
    documents = workloads.documents(tokenizer)
    if options.figure == "passes":
        compare(peers(documents, has_arctic), cases)
    elif options.figure == "ablation":
        compare(ablations(documents), cases)
        compare_after_change(ablations(documents), everything["agent steps"], tokenizer)
    elif options.figure == "scale":
        draft_scale.report(tokenizer, cases, has_arctic)
    else:
        race = draft_timing.Race(models.load_model(options.model, options.device, "float32"), documents, options.also)
        if options.figure == "time":
            race.report_alone(cases, options.new_tokens)
        else:
            race.report_batches(cases, options.sizes, options.new_tokens)


if __name__ == "__main__":
    main()

"""Fits the weights of ucm/speculation/weights.py, by the likelihood of the fitting half's answers.

python tools/draft_weights.py [--model FOLDER] [--rounds 6]
"""

import argparse
from pathlib import Path

import draft_workloads as workloads

from ucm.cli.options import DEFAULT_MODEL
from ucm.connectors import models
from ucm.speculation import PMRTree
from ucm.speculation.weights import Weights

_FIXED = ("recency",)  # no source grows old in so few requests
_FIRST_STEP = 0.5


def loss(weights: Weights, tree: PMRTree, cases: dict[str, list[workloads.Case]]) -> float:
    """Nats a token. The kinds take turns, so that each meets the others' responses."""
    tree.weights, total = weights, 0.0
    for turn in zip(*cases.values(), strict=True):
        for prompt, answer in turn:
            drafter = tree.new_drafter(prompt, 1 << 24, None)
            for start in range(0, len(answer), 4):
                drafter.commit(answer[start : start + 4])
            drafter.remember()
            total -= drafter.log_likelihood
    return total / sum(len(case.answer) for own in cases.values() for case in own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--answers", type=Path, default=Path("build/draft-answers"))
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    cases = workloads.load_cases(options.model, "fitting", options.answers)
    documents = workloads.documents(models.load_tokenizer(options.model))

    def judged(weights: Weights) -> float:
        (tree := PMRTree()).add(documents)
        return loss(weights, tree, cases)

    best, least = Weights(), judged(Weights())
    steps = {name: _FIRST_STEP * max(0.1, abs(value)) ** 0.5 for name, value in best._asdict().items()}
    for _ in range(options.rounds):
        for name in [name for name in steps if name not in _FIXED]:
            for step in (steps[name], -steps[name]):
                if (tried := judged(other := best._replace(**{name: round(getattr(best, name) + step, 2)}))) < least:
                    best, least, steps[name] = other, tried, 1.2 * step
                    break
            else:
                steps[name] /= 2
        print(f"{least:.4f} nats a token: {best}", flush=True)


if __name__ == "__main__":
    main()

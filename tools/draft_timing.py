"""Wall time with and without drafting. The runners take turns token by token, so a slow spell hits all alike."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draft_workloads import Case

import ucm
from ucm.connectors.hf import Runner
from ucm.speculation import PMRTree

CONTROLS = {"no-budget": {"adaptive": False}, "no-drafts": {"max_tokens": 0}}

_LEAST_PROMPTS = 8  # small batches are run several times


class Race:
    def __init__(self, model: Any, documents: dict[str, list[int]], controls: Sequence[str]) -> None:
        self._documents = documents
        self._trees = {"plain": None, "drafting": PMRTree()} | {name: PMRTree(**CONTROLS[name]) for name in controls}
        self._stores = {name: ucm.open(host_size="512MiB") for name in self._trees}
        self._runners = {name: Runner(model, self._stores[name], draft=tree) for name, tree in self._trees.items()}
        for runner in self._runners.values():
            runner.generate([1] * 64, 1)

    def report_alone(self, cases: dict[str, list[Case]], new_tokens: int) -> None:
        for kind, own in cases.items():
            self._forget_responses()
            self._report(kind, [self._run([prompt], min(new_tokens, len(answer))) for prompt, answer in own])

    def report_batches(self, cases: dict[str, list[Case]], sizes: Sequence[int], new_tokens: int) -> None:
        """A batch takes the kinds in turn. Equal prompts in it do not help each other: none has ended."""
        mixed = [case.prompt for turn in zip(*cases.values(), strict=True) for case in turn]
        for size in sizes:
            self._forget_responses()
            prompts = itertools.cycle(mixed)
            batches = [list(itertools.islice(prompts, size)) for _ in range(max(1, _LEAST_PROMPTS // size))]
            self._report(f"batch of {size}", [self._run(batch, new_tokens) for batch in batches])

    def _forget_responses(self) -> None:
        for tree in filter(None, self._trees.values()):
            tree.clear()
            tree.add(self._documents)

    def _run(self, prompts: list[list[int]], new_tokens: int) -> Counter[tuple[str, str]]:
        """Every runner starts with an empty store."""
        totals, results, running, made = Counter[tuple[str, str]](), {}, {}, Counter[str]()
        for name, runner in self._runners.items():
            self._stores[name].clear()
            started_at = time.perf_counter()
            results[name], running[name] = runner.start_generation(prompts, new_tokens)
            totals[name, "seconds"] += time.perf_counter() - started_at
        while running:
            name, started_at = min(running, key=made.__getitem__), time.perf_counter()
            if next(running[name], None) is None:
                del running[name]
            totals[name, "seconds"] += (seconds := time.perf_counter() - started_at)
            totals[name, "decoding"] += seconds * (made[name] >= len(prompts))
            made[name] += 1
        for name, own in results.items():
            for result, plain in zip(own, results["plain"], strict=True):
                totals[name, "differing"] += result.tokens != plain.tokens
                totals[name, "tokens"] += len(result.tokens) - 1
                totals[name, "passes"] += result.draft.passes if result.draft else 0
                totals[name, "drafted"] += result.draft.drafted_tokens if result.draft else 0
        return totals

    def _report(self, label: str, runs: list[Counter[tuple[str, str]]]) -> None:
        total = sum(runs, Counter())
        for name in list(self._trees)[1:]:
            whole, decoding = (total["plain", part] / total[name, part] for part in ("seconds", "decoding"))
            tokens, drafted = (total[name, count] / total[name, "passes"] for count in ("tokens", "drafted"))
            print(
                f"{label}, {name}: {whole:.2f} times as fast as plain ({total['plain', 'seconds']:.1f} s), and "
                f"{decoding:.2f} behind the first token; {tokens:.2f} tokens a pass of {drafted:.1f} drafted; "
                f"{total[name, 'differing']} answers differ",
                flush=True,
            )

"""The time of a drafting step, and the bytes of a token, with much text indexed: the running Python's library."""

import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from draft_replay import Arctic, Contender, Nodes, Ours, replay
from draft_workloads import Case

from ucm.speculation import PMRTree

_SIZES = 1_000_000, 10_000_000
_CACHE_BYTES = 64 << 20


class Timed:
    """In processor time. A step is taking in the accepted tokens and making the next draft."""

    def __init__(self, contender: Contender) -> None:
        self.begin, self.end = contender.begin, contender.end
        self.steps_ms: list[float] = []
        self._contender = contender

    def commit(self, tokens: list[int]) -> None:
        self._started_at = time.thread_time()
        self._contender.commit(tokens)

    def draft(self) -> Nodes:
        nodes = self._contender.draft()
        self.steps_ms.append(1e3 * (time.thread_time() - self._started_at))
        return nodes


def _library(tokenizer: Any) -> Iterator[tuple[str, Any]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts and (text := path.read_text(errors="replace")):
            yield str(path), np.array(tokenizer.encode(text, verbose=False), np.uint32)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def _time_steps(name: str, contender: Contender, cases: list[Case]) -> None:
    """Half the cases run with the caches emptied before each step, as a model's pass on a CPU empties them."""
    junk = np.zeros(_CACHE_BYTES, np.uint8)
    for state, own, before_step in (("warm", cases[::2], bool), ("cold", cases[1::2], junk[::64].sum)):
        junk += 1
        replay(timed := Timed(contender), own, before_step)
        mean, worst = np.mean(timed.steps_ms), np.percentile(timed.steps_ms, 99)
        print(f"  {name}, {state} caches: {mean:.3f} ms a step, and {worst:.3f} at the 99th percentile", flush=True)


def report(tokenizer: Any, cases: dict[str, list[Case]], has_arctic: bool) -> None:
    mixed = [case for own in cases.values() for case in own]
    documents, count, library = {}, 0, _library(tokenizer)
    for size in _SIZES:
        while count < size and (document := next(library, None)):
            documents[document[0]] = document[1][: size - count]
            count += len(documents[document[0]])
        with tempfile.TemporaryDirectory() as folder:
            PMRTree(path=folder, tokenizer=tokenizer, max_bytes="1GiB").add(documents)
            tree, started_at = PMRTree(path=folder, tokenizer=tokenizer, max_bytes="1GiB"), time.perf_counter()
            tree.documents()
            open_s, file_bytes = time.perf_counter() - started_at, next(Path(folder).iterdir()).stat().st_size
            print(
                f"{count:,} tokens: opened in {open_s:.2f} s; {tree.size_bytes / count:.1f} bytes a token in memory, "
                f"{file_bytes / count:.1f} on disk"
            )
        for name, options in (("within the budget", {}), ("always 32 nodes", {"adaptive": False})):
            (tree := PMRTree(max_bytes="1GiB", **options)).add(documents)
            _time_steps(name, Ours(tree), mixed)
        if has_arctic:
            before_bytes = _resident_bytes()
            arctic = Arctic({name: tokens.tolist() for name, tokens in documents.items()}, max_spec_tokens=32)
            print(f"  Arctic: {(_resident_bytes() - before_bytes) / count:.0f} bytes a token")
            _time_steps("Arctic", arctic, mixed)
            del arctic

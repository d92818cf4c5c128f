"""Notices texts that keep coming back at other places in prompts. It remembers only hashes."""

import itertools
import threading
from collections import OrderedDict

import numpy as np

_WINDOW_TOKENS = 16
_ANCHOR_BITS = 2  # one window in four is an anchor, chosen by its own tokens, and so wherever it stands
_MOST_ANCHORS = 1 << 18  # about a million tokens of prompts, in 60 MiB
_SIGHTINGS = 3  # each behind other text. A prefix that comes back is an exact hit.
_LEAST_TOKENS = 128


class Learner:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._prefixes: OrderedDict[int, tuple[int, ...]] = OrderedDict()  # by anchor, the longest unseen first
        self._lock = threading.Lock()

    def recurring(self, tokens: list[int], scope: bytes, covered: list[range]) -> list[range]:
        """Notes a prompt, and gives its runs of whole blocks that have now come often enough, outside `covered`."""
        if len(tokens) < _LEAST_TOKENS:
            return []
        starts, anchors, prefixes = _anchors(tokens, scope)
        is_free = np.ones(len(tokens), bool)
        for span in covered:
            is_free[max(0, span.start - _WINDOW_TOKENS + 1) if span else 0 : span.stop] = False
        are_due = np.array(self._note(anchors, prefixes), bool) & is_free[starts]
        runs = []
        for is_due, group in itertools.groupby(zip(starts, are_due, strict=True), lambda pair: pair[1]):
            places = [start for start, _ in group]
            count = (places[-1] + _WINDOW_TOKENS - places[0]) // self._block_tokens * self._block_tokens
            if is_due and count >= _LEAST_TOKENS:
                runs.append(range(places[0], places[0] + count))
        return runs

    def _note(self, anchors: list[int], prefixes: list[int]) -> list[bool]:
        """Whether each has come often enough. One that repeats within a prompt counts once."""
        are_due: dict[int, bool] = {}
        with self._lock:
            for anchor, prefix in zip(anchors, prefixes, strict=True):
                if anchor not in are_due:
                    seen = self._prefixes.pop(anchor, ())
                    if prefix not in seen and len(seen) < _SIGHTINGS:
                        seen += (prefix,)
                    self._prefixes[anchor], are_due[anchor] = seen, len(seen) == _SIGHTINGS
            while len(self._prefixes) > _MOST_ANCHORS:
                self._prefixes.popitem(last=False)
        return [are_due[anchor] for anchor in anchors]


def _anchors(tokens: list[int], scope: bytes) -> tuple[list[int], list[int], list[int]]:
    """Each one's place, its hash within the scope, and a hash of all tokens up to its end."""
    mixed = _mixed(np.array(tokens, np.uint64) + np.uint64(1))
    weights = _mixed(np.arange(1, len(tokens) + 1, dtype=np.uint64)) | np.uint64(1)
    windows = _mixed(np.lib.stride_tricks.sliding_window_view(mixed, _WINDOW_TOKENS) @ weights[:_WINDOW_TOKENS])
    starts = np.flatnonzero(windows >> np.uint64(64 - _ANCHOR_BITS) == 0)
    anchors = windows[starts] ^ np.frombuffer(scope, np.uint64, 1)
    return starts.tolist(), anchors.tolist(), np.cumsum(mixed * weights)[starts + _WINDOW_TOKENS - 1].tolist()


def _mixed(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    mixed: np.ndarray = numbers ^ numbers >> np.uint64(32)
    return mixed

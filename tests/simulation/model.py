"""What the store owes its caller: the dictionary that it is checked against."""

import threading
from collections import defaultdict

import numpy as np

from ucm.base.keys import key_array


class BrokenPromiseError(AssertionError):
    pass


class Model:
    """Blocks go by their stored key. A delete starts a new version of a block, which has other bytes."""

    def __init__(self):
        self._lock = threading.Lock()  # the store's threads report what they place and evict
        self._newest = defaultdict(int)
        self._oldest = defaultdict(int)  # version that may still be served
        self._saved = set()
        self._flushed = set()
        self._place = {}  # the generation of each block's region
        self._members = defaultdict(set)  # all that were ever placed in a generation
        self._damaged = set()

    def newest(self, names):
        return [self._newest[name] for name in names]

    def oldest(self, names):
        return [self._oldest[name] for name in names]

    def flushed(self):
        with self._lock:
            return set(self._flushed)

    def will_save(self, names):
        with self._lock:
            self._saved.update(names)

    def did_not_save(self, names):
        with self._lock:
            self._saved.difference_update(names)

    def did_flush(self, has_succeeded):
        with self._lock:
            if has_succeeded:
                self._flushed |= {name for name in self._saved if self._place.get(name) not in self._damaged}
            self._saved.clear()

    def will_delete(self, names):
        self.evicted(names)
        for name in names:
            self._newest[name] += 1

    def did_delete(self, names):
        self._oldest.update(zip(names, self.newest(names), strict=True))

    def evicted(self, names):
        with self._lock:
            self._saved.difference_update(names)
            self._flushed.difference_update(names)

    def placed(self, names, generation):
        with self._lock:
            self._place.update(dict.fromkeys(names, generation))
            self._members[generation].update(names)
            if generation in self._damaged:
                self._flushed.difference_update(names)

    def recovered(self, names, generation):
        """A store runs on after its crash, and may have moved blocks from where they are found."""
        with self._lock:
            self._place.update(dict.fromkeys(names, generation))

    def damaged(self, generation):
        """Injected damage excuses the loss of the region's blocks, and no others."""
        with self._lock:
            self._damaged.add(generation)
            self._flushed -= self._members[generation]


def names_of(stored_keys):
    return [key.tobytes() for key in stored_keys]


def right_words(keys, versions, layers, words):
    """[layers, blocks, words] of int64. A page's first word is its version."""
    versions = np.array(versions, np.int64)
    seeds = key_array(keys)[:, 0].view(np.int64) + versions * 0x2545F4914F6CDD1D
    pages = seeds[:, None] * (2 * np.arange(layers * words).reshape(layers, 1, words) + 1)
    pages[:, :, 0] = versions
    return pages

"""An engine that checks every byte that it is given."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import ucm
from tests.simulation.model import BrokenPromiseError, names_of, right_words
from ucm.base.keys import key_array

LONGEST_CHAIN = 8
MAX_IN_FLIGHT = 4

_LANES = 2 * MAX_IN_FLIGHT  # of pages; they take turns, so that a late write into a freed one shows
_UNTOUCHED = -1


class InFlight(NamedTuple):
    is_save: bool
    transfer: ucm.Load | ucm.Save
    finish: Callable[[], int]


class Caller:
    def __init__(self, store, spec, model):
        self.spec = spec
        self._model = model
        shape = spec.layers, _LANES * LONGEST_CHAIN, *spec.page_shape(0)
        pages = np.empty(shape, np.uint8)
        self._words = pages.reshape(*shape[:2], -1).view(np.int64)
        self._words[:] = _UNTOUCHED
        self._free_lanes = [*range(_LANES)]
        self.kv = store.attach(spec, list(torch.from_numpy(pages)))

    def names(self, keys):
        return names_of(self.kv.families[0].stored_keys(key_array(keys)))

    def start_save(self, keys, is_layered):
        names, page_ids = self.names(keys), self._take_lane(len(keys))
        self._words[:, page_ids] = self._right(keys, self._model.newest(names))
        self._model.will_save(names)
        save = self.kv.begin_save(keys, page_ids) if is_layered else self.kv.save(keys, page_ids)
        for layer in range(self.spec.layers) if is_layered else []:
            save.save_layer(layer)
        save.commit()

        def finish():
            count = save.wait()
            self._model.did_not_save(names[count:])
            self._free_lane(page_ids)
            return count

        return InFlight(True, save, finish)

    def start_load(self, keys):
        names, page_ids = self.names(keys), self._take_lane(len(keys))
        oldest, load = self._model.oldest(names), self.kv.load(keys, page_ids)

        def finish():
            count = load.wait()
            words = self._words[:, page_ids[:count]]
            versions = words[0, :, 0]
            if not np.array_equal(words, self._right(keys[:count], versions)):
                raise BrokenPromiseError("wrong byte")
            if (versions < oldest[:count]).any():
                raise BrokenPromiseError("a deleted block came back")
            self._free_lane(page_ids)
            return count

        return InFlight(False, load, finish)

    def _right(self, keys, versions):
        return right_words(keys, versions, self.spec.layers, self._words.shape[2])

    def _take_lane(self, count):
        first = self._free_lanes.pop(0) * LONGEST_CHAIN
        if (self._words[:, first : first + LONGEST_CHAIN] != _UNTOUCHED).any():
            raise BrokenPromiseError("pages were written after their transfer had ended")
        return [*range(first, first + count)]

    def _free_lane(self, page_ids):
        self._words[:, page_ids] = _UNTOUCHED
        self._free_lanes.append(page_ids[0] // LONGEST_CHAIN)

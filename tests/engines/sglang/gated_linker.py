"""The linker, in a server that a test can stop in mid-transfer, and where no stale or early page passes for a hit."""

import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.faults import eventually
from ucm.connectors.sglang import UCMLinker
from ucm.store.view import KV

_GATES = Path(os.environ["GATES"])
_JUNK = 0x42


class _LateLoad:
    """As on a GPU at its slowest: a buffer's pages arrive only when something waits for them."""

    def __init__(self, load, pool, page_ids):
        self._has_landed, self._page_ids = load.succeeded(), page_ids
        self._late = {number: (each.pages, each.pages[page_ids]) for number, each in enumerate(pool.buffers)}
        for pages, _ in self._late.values():
            pages[page_ids] = _JUNK

    def order_after(self, last):
        for number in [number for number in self._late if number <= last]:
            pages, loaded = self._late.pop(number)
            pages[self._page_ids] = loaded

    def succeeded(self):
        self.order_after(sys.maxsize)
        return self._has_landed


def _save_unless_stuck(kv, keys, page_ids, parent):
    """A stuck save goes on when the folder `stuck` is gone."""
    if not (_GATES / "stuck").exists():
        return _save(kv, keys, page_ids, parent=parent)
    save = kv.begin_save(keys, page_ids, parent=parent)

    def wait(timeout_s):
        if (_GATES / "stuck").exists():
            time.sleep(timeout_s)
            raise TimeoutError
        return save.commit_whole().wait(timeout_s)

    return SimpleNamespace(wait=wait, cancel=save.cancel)


_save, KV.save = KV.save, _save_unless_stuck


class GatedLinker(UCMLinker):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._parents, save = {}, self._saves._save

        def checked(transfers, written, lineage):
            parent = lineage.parent
            assert self._parents.get(transfers[0].keys[0], parent) == parent, "a save names the wrong parent"
            return save(transfers, written, lineage)

        self._saves._save = checked

    def lookup(self, rid, transfers):
        self._parents.update(zip(transfers[0].keys[1:], transfers[0].keys, strict=False))
        return super().lookup(rid, transfers)

    def load(self, rid, transfers):
        _stop_at("found")
        if rid == "lost on the second rank" and torch.distributed.get_rank():
            link = self._loads._links.current(0)[transfers[0].name]
            link.kv.delete(link.keys(transfers[0].keys[-1:]))
        return super().load(rid, transfers)

    def start_layer_wise_loading(self):
        _stop_at("admitted")
        page_ids = defaultdict(list)
        for held in (held for parts in self._loads._queued.values() for held in parts):
            page_ids[held.link] += held.page_ids.tolist()
        index = super().start_layer_wise_loading()
        running = self._loads._running
        for place, ((link, load), pool) in enumerate(zip(running, self.pools.values(), strict=False)):
            running[place] = link, _LateLoad(load, pool, page_ids[link])
        return index

    def reset(self):
        super().reset()
        for pool in self.pools.values():
            for buffer in pool.buffers:
                buffer.pages.fill_(_JUNK)


def _stop_at(name):
    """For as long as a folder of this name exists. Each rank leaves a file in it."""
    gate = _GATES / name
    if gate.exists():
        (gate / str(os.getpid())).touch()
        eventually(lambda: not gate.exists())

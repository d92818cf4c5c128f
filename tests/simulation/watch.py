"""Hooks in the real store: they tell the model what the disk tier does."""

import contextlib
import os
import threading

import ucm
from tests.simulation.model import names_of
from ucm.base.settings import read_settings
from ucm.daemon.server import daemon as server
from ucm.daemon.server import loan
from ucm.store.books.evictor import Evictor
from ucm.store.books.index import DISK
from ucm.store.disk.tier import DiskTier

_LEASE_S = 0.05


def report_to(model, patch):
    fill, recover, evict = DiskTier.fill, DiskTier.recover, Evictor.evict

    def reporting_fill(tier, placed, rows, wanted):
        model.placed(names_of(tier._index.keys[rows[wanted]]), placed.ledger.region.generation)
        fill(tier, placed, rows, wanted)

    def reporting_recover(tier):
        recover(tier)
        for region, ledger in tier.ledgers.items():
            model.recovered(names_of(tier._index.keys[ledger.live_rows()]), region.generation)

    def reporting_evict(evictor, *arguments):
        rows = evict(evictor, *arguments)
        if evictor._bit == DISK:
            model.evicted(names_of(evictor._index.keys[rows]))
        return rows

    patch.setattr(DiskTier, "fill", reporting_fill)
    patch.setattr(DiskTier, "recover", reporting_recover)
    patch.setattr(Evictor, "evict", reporting_evict)


@contextlib.contextmanager
def through_a_daemon(socket_path, settings, patch):
    """The daemon runs in this process, so that it has the same drive."""
    settings = read_settings(settings | {"listen": f"unix://{socket_path}"}, None)
    patch.setattr(loan, "_LEASE_PER_LOAD_TIMEOUT", _LEASE_S / settings.load_timeout_s)
    patch.setattr(os, "umask", lambda _: 0)
    stop, listening = threading.Event(), threading.Event()

    def serve():
        with contextlib.suppress(ucm.DiskError):  # of its last flush
            server.serve(settings, None, stop, listening.set)

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        listening.wait()
        with ucm.connect(settings.listen) as store:
            yield store
    finally:
        stop.set()
        thread.join()

"""Holds blocks in a daemon's arena, on a connection of their own."""

from collections.abc import Callable

from ucm.base.arrays import Keys
from ucm.base.family import Family
from ucm.daemon.client.contact import FAULTS, Connection
from ucm.daemon.client.leases import release
from ucm.daemon.protocol.messages import MAX_KEYS, blocks_message, int64s
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.storage_backends.memory import SharedMapping
from ucm.store.source import Arena, Held


def named(instance: bytes, mapping: SharedMapping) -> Arena:
    return Arena(instance + b"%d" % mapping.version[1], mapping)


class DaemonHolder:
    def __init__(self, connection: Connection, arena: SharedMapping, on_resize: Callable[[], None]) -> None:
        self._connection = connection
        self._arena = arena
        self._on_resize = on_resize
        self._is_out_of_step = False  # a late answer would be taken for the next call's

    def add(self, family: Family, keys: Keys) -> Held | None:
        if self._is_out_of_step:
            return None
        contact = self._connection.contact
        try:
            lent = self._connection.ask(hold=blocks_message(family, keys[:MAX_KEYS])).lease
            if lent.arena.resizes != self._arena.version[1]:
                self._arena = contact.current_arena(self._arena, lent.arena)
                self._on_resize()
        except FAULTS:
            self._is_out_of_step = True
            return None
        return Held(named(contact.instance, self._arena), int64s(lent.offsets))

    def release(self, was_loaded: bool) -> None:
        if self._is_out_of_step:
            self._connection.close()
        else:
            release(self._connection, fast.Release(intact_blocks=MAX_KEYS if was_loaded else 0))

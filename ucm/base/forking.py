"""Keeps forked children, such as data loaders' workers, from holding a store's locks and connections open."""

import functools
import os

_descriptors: set[int] = set()


def keep_from_children(descriptor: int) -> None:
    """Until `forget`, which must come before the descriptor is closed."""
    _watch_forks()
    _descriptors.add(descriptor)


def forget(descriptor: int) -> None:
    _descriptors.discard(descriptor)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    # Replaced and not closed, since the objects that own them may still close them.
    with open(os.devnull) as nothing:
        while _descriptors:
            os.dup2(nothing.fileno(), _descriptors.pop(), inheritable=False)

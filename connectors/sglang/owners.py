"""Whose a page is. SGLang hashes a request's `cache_salt` into its pages' names, and tells a backend only those."""

import inspect
import threading
from array import array
from collections import OrderedDict
from typing import Any

from sglang.srt.managers.cache_controller import StorageOperation
from sglang.srt.mem_cache.utils import get_hash_str

from ucm.base.owners import NO_OWNER, UNKNOWN_OWNER, owner_of

_MOST_PROMPTS = 1 << 16


class Owners:
    """A lookup's operation has the salt, and a save's has not. Both name their prompt's first page, which joins them.

    SGLang's tree knows too, but only the scheduler's thread may ask it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_first_hash = OrderedDict[str, int]()

    def of_caller(self, hashes: list[str]) -> int:
        """For a call from one of SGLang's storage threads."""
        if (operation := _operation_of_caller()) is None or not hashes:
            return UNKNOWN_OWNER
        first_hash = (operation.prefix_keys or operation.all_hash_values or operation.hash_value or hashes)[0]
        with self._lock:
            owner = self._by_first_hash.pop(first_hash, None)
            self._by_first_hash[first_hash] = owner = _owner_in(operation) if owner in (None, UNKNOWN_OWNER) else owner
            if len(self._by_first_hash) > _MOST_PROMPTS:
                self._by_first_hash.popitem(last=False)
        return owner


def _owner_in(operation: Any) -> int:
    tokens, hashes = operation.token_ids, operation.hash_value
    if hasattr(tokens, "cache_salt"):
        return owner_of(tokens.cache_salt)
    if hashes and not operation.prefix_keys:  # a prompt that was too short for a lookup
        first_page = array("q", tokens[: len(tokens) // len(hashes)])
        if get_hash_str(first_page) == hashes[0]:
            return NO_OWNER
    return UNKNOWN_OWNER


def _operation_of_caller() -> Any:
    frame = inspect.currentframe()
    while frame:
        if "operation" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("operation"), StorageOperation):
            return frame.f_locals["operation"]
        frame = frame.f_back
    return None

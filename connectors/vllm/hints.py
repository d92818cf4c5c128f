"""Hints that come with a request, as `kv_transfer_params: {"ucm": {"ttl_s": 300, "ended": true}}`."""

import functools
import logging
from typing import Any

from ucm.base.errors import UCMError
from ucm.base.workers import Workers
from ucm.connectors.vllm.documents.features import Features
from ucm.connectors.vllm.saves import Saves
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.tracked import Tracked

_log = logging.getLogger(__name__)


class Hints:
    """Each waits for its request's saves, which bound their number."""

    def __init__(self, shards: Shards, saves: Saves, threads: Workers, features: Features | None) -> None:
        served = {"reuse": True, "chunk": features and features.reuse, "compress": features and features.compress}
        self._wishes = {name for name, is_served in served.items() if is_served}  # these are read when it starts
        self._shards = shards
        self._saves = saves
        self._threads = threads
        self._waiting: dict[str, tuple[dict[int, list[bytes]], Any]] = {}

    def add(self, tracked: Tracked) -> None:
        """For a request that has finished."""
        hint, chain, size = tracked.parameters.get("ucm"), tracked.chain, self._shards.hit_tokens
        if isinstance(hint, dict):
            hint = {name: value for name, value in hint.items() if name not in self._wishes}
        if hint and chain:
            end = chain.named_tokens // size * size
            keys = {group: chain.keys(end, tokens) for group, tokens in self._shards.block_tokens.items()}
            self._waiting[tracked.request.request_id] = keys, hint
            self.send_if_saved(tracked.request.request_id)

    def send_if_saved(self, request_id: str) -> None:
        if request_id in self._waiting and not self._saves.has_any_of(request_id):
            self._threads.start(functools.partial(self._send, *self._waiting.pop(request_id)))

    def _send(self, keys: dict[int, list[bytes]], hint: Any) -> None:
        try:
            self._shards.hint(keys, **hint)
        except (UCMError, TypeError) as error:
            _log.warning("a request's hint was ignored: %.200r", str(error))

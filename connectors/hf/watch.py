"""Tells, all through one request, whether its passes are those that its keys name."""

import functools
import logging

from ucm.base.metrics import Counters
from ucm.connectors.hf import weights
from ucm.connectors.hf.model import Model, Sighting
from ucm.connectors.hf.state import autocast_of

_log = logging.getLogger(__name__)

_EXPLANATIONS = {
    "hook": "the model has a forward hook, or an adapter that was chosen for one call",
    "patch": "the model runs code that is not its own",
    "training": "the model is in training mode",
    "change": "the model changed while the request was open",
    "argument": "the model got an argument that no key covers",
    "length": "at this length, the model's KV depends on padding or on later tokens",
}


class Watch:
    """Once it has a doubt, it keeps it: the request then neither loads nor saves."""

    def __init__(self, model: Model, start: Sighting, counters: Counters) -> None:
        self.reason: str | None = None
        self.has_paused = False  # the caller's code has run between passes
        self.found_unseen_write = False  # the weights differ, and there is no telling since when
        self._model = model
        self._start = start
        self._state = start.state
        self._counters = counters
        self._passes_at_reading: int | None = model.passes
        if start.obstacle:
            self.give_up(start.obstacle)

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self.reason] if self.reason else ""

    def give_up(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            self._counters.add(f"bypassed_requests_{reason}")
            _say_once(reason)

    def holds(self) -> bool:
        """Quick enough for every pass. It sees all but writes that go around torch's own counting of them."""
        if self.reason:
            return False
        state = self._model.state()
        if obstacle := state.obstacle():
            self.give_up(obstacle)
        elif autocast_of(self._model.module) != self._start.autocast:
            self.give_up("change")
        elif state is not self._state:
            is_same = state.modules == self._state.modules
            if is_same and state.stamps != self._state.stamps:
                is_same = weights.read(state) == self._start.fingerprint
            if not is_same:
                self.give_up("change")
            self._state = state
        return self.reason is None

    def confirm(self) -> bool:
        """Also reads all the weights, unless no pass has run since the last time."""
        if self.holds() and self._passes_at_reading != self._model.passes:
            self._passes_at_reading = self._model.passes
            if weights.read(self._state) != self._start.fingerprint:
                self.found_unseen_write = True
                self.give_up("change")
        return self.reason is None

    def confirm_now(self) -> bool:
        """Before a pass of the caller's own, who may have done anything since the last reading."""
        self._passes_at_reading = None
        return self.confirm()


@functools.cache
def _say_once(reason: str) -> None:
    _log.warning("KV is neither loaded nor saved where %s", _EXPLANATIONS[reason])

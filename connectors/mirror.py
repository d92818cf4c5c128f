"""Shows the store's metrics on an engine's own /metrics page, so that nothing else needs to be scraped."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ucm.base.errors import UCMError
from ucm.base.version import VERSION
from ucm.connectors.options import Options
from ucm.daemon.client.channel import Caller
from ucm.daemon.client.contact import FAULTS
from ucm.daemon.protocol.figures import Figure, figures_of
from ucm.daemon.protocol.messages import stats_of
from ucm.daemon.protocol.releases import release_of

_EVERY_S = 2.0
_REST_PER_WORK = 20  # a large store's figures take its daemon a while,
_MAX_REST_S = 30.0  # so they are asked for less often
_IS_UP = Figure("ucm_daemon_up", "1 if the daemon answers.", "", {"": 1})


class Mirror:
    """A thread copies the figures, since an idle engine makes no calls.

    All are gauges, even the totals: each of an engine's processes may write the same one, and counters would add up.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Figure]],
        gauge_type: Callable[..., Any],
        engine: str,
        model_name: str,
        left_out: Collection[str] = (),
    ) -> None:
        self._read = read
        self._gauge_type = gauge_type
        self._engine = engine
        self._model_name = model_name
        self._left_out = left_out
        self._gauges: dict[str, Any] = {}
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="ucm-metrics", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # the engine deletes its metrics' folder as it exits
            while not self._stopped.is_set():
                started_at = time.monotonic()
                for figure in self._read():
                    self._show(figure)
                rest_s = min(_MAX_REST_S, _REST_PER_WORK * (time.monotonic() - started_at))
                self._stopped.wait(max(_EVERY_S, rest_s))
            if _IS_UP.name in self._gauges:  # a series cannot be taken off the page
                self._show(_IS_UP._replace(values={"": math.nan}))

    def _show(self, figure: Figure) -> None:
        if figure.name in self._left_out:
            return
        if figure.name not in self._gauges:
            self._gauges[figure.name] = self._gauge_type(
                name=f"{self._engine}:{figure.name}",
                documentation=figure.meaning,
                labelnames=["model_name", figure.label] if figure.label else ["model_name"],
                multiprocess_mode="mostrecent",
            )
        for label, value in figure.values.items():
            labels = [self._model_name, label] if figure.label else [self._model_name]
            self._gauges[figure.name].labels(*labels).set(value)


def daemons_figures(options: Options) -> Iterator[Figure]:
    """Over gRPC, whose callers do not keep an idle daemon from ending."""
    try:
        caller = Caller(options.find_daemon(), options.settings)
        release, stats = release_of(caller.hello().version), stats_of(caller.stats())
    except (*FAULTS, UCMError):
        yield _IS_UP._replace(values={"": 0})
        return
    yield from figures_of(stats)
    yield Figure("ucm_release_mismatch", "1 if the daemon is of another release.", "", {"": release != VERSION})
    yield _IS_UP

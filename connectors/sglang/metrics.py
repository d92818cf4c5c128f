"""UCM's figures on SGLang's /metrics page."""

import functools

from sglang.srt import runtime_context as context

from ucm.connectors.mirror import Mirror, daemons_figures
from ucm.connectors.options import Options
from ucm.connectors.sglang.engine import Engine
from ucm.daemon.protocol.figures import figures_of
from ucm.store.store import Store


def start_mirror(engine: Engine | None, options: Options, store: Store) -> Mirror | None:
    if not (engine and engine.reports_metrics):
        return None
    from prometheus_client import Gauge  # at its import, it looks for the folder that SGLang's page is made from

    # The page reads that folder and no registry, which would refuse the names of a backend that is attached again.
    gauge_type = functools.partial(Gauge, registry=None)
    read = (lambda: daemons_figures(options)) if store.runtime.daemon else (lambda: figures_of(store.stats()))
    return Mirror(read, gauge_type, "sglang", context.get_serving().served_model_name)

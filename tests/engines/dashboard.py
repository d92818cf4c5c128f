"""The dashboard, on a real Prometheus that scrapes an engine and nothing else."""

from tests.support.faults import eventually
from tests.support.prometheus import DASHBOARD, Prometheus


def check_dashboard(server, engine, folder, cause_a_hit):
    """`cause_a_hit` has the engine compute some prompt, and load one from host memory."""
    eventually(lambda: server.metric(f"{engine}:ucm_daemon_up") == 1)
    with Prometheus(folder, [server.port]) as prometheus:
        cause_a_hit()
        eventually(lambda: 0 < prometheus.panel("Hit rate by tier").get("host", 0) <= 1)
        eventually(lambda: sum(prometheus.panel("Prefill time saved").values()) > 0)
        eventually(lambda: 0 < sum(prometheus.panel("Prompt tokens from the store").values()) < 1)
        assert 0 < prometheus.panel("Tiers in use")["host"] <= 1
        empty = {panel["title"] for panel in DASHBOARD["panels"] if not prometheus.panel(panel["title"])}
        assert empty == {"Latency, 99th percentile"}
        assert "UcmDaemonAway" not in prometheus.firing()

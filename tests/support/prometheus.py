"""A real Prometheus on loopback, with the example's rules. A copy of them fires without waiting."""

import json
import math
import re
import time
import urllib.parse
import urllib.request

from tests.support.faults import ROOT
from tests.support.servers import Server, free_ports, program

DASHBOARD = json.loads((ROOT / "examples/deploy/grafana.json").read_text())
RULES = ROOT / "examples/deploy/alerts.yaml"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    def __init__(self, home, ports):
        (self._port,) = free_ports(1)
        quick = re.sub(r"for: \w+", "for: 0s", RULES.read_text()).replace("name: ucm", "name: quick")
        quick = quick.replace("alert: ", "alert: Quick")
        quick = re.sub(r'(blocks_total"}|saves_total"})\[1?5m\]', r"\1[3s]", quick)  # rates of late
        (home / "quick.yaml").write_text(quick)
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(RULES), str(home / "quick.yaml")],  # it does not start with a wrong rule or template
            "scrape_configs": [{"job_name": "ucm", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}],
        }
        (home / "config.yaml").write_text(json.dumps(config))
        command = [program("prometheus"), f"--config.file={home}/config.yaml"]
        command.append(f"--web.listen-address=127.0.0.1:{self._port}")
        self._server = Server(home / "server", command, lambda: len(self.query("up == 1")) == len(ports))

    def query(self, expression):
        """Each series that has a number, as its labels and that number."""
        found = self._get("query", query=expression.replace("$__rate_interval", "10m"))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found if not math.isnan(float(each["value"][1]))]

    def panel(self, title):
        """Its lines, by their legends."""
        (targets,) = [panel["targets"] for panel in DASHBOARD["panels"] if panel["title"] == title]
        return {
            re.sub(r"{{(\w+)}}", lambda name: labels.get(name[1], ""), target["legendFormat"]).strip(): value  # noqa: B023
            for target in targets
            for labels, value in self.query(target["expr"])
        }

    def firing(self):
        """The ports that each alert fires for."""
        rules = [rule for group in self._get("rules")["groups"] if group["name"] == "quick" for rule in group["rules"]]
        assert [rule["lastError"] for rule in rules if rule["health"] == "err"] == []
        return {
            rule["name"].removeprefix("Quick"): {
                int(alert["labels"]["instance"].rpartition(":")[2]) for alert in rule["alerts"]
            }
            for rule in rules
            if rule["alerts"]
        }

    def _get(self, path, **arguments):
        time.sleep(0.02)  # its callers poll
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urllib.parse.urlencode(arguments)}"
        with _DIRECT.open(url, timeout=60) as reply:
            return json.load(reply)["data"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.kill()

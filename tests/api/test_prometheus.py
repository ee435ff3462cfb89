"""The dashboard, the rules and the manual's queries, on a real Prometheus that scrapes a real whywait."""

import json
import re
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.support.product import NO_AUTHORITIES
from tests.support.programs import ROOT, eventually, free_port, program

RULES = ROOT / "deploy/prometheus-rules.yaml"
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
MANUAL = (ROOT / "docs/metrics.md").read_text()
AUTOSCALER_QUERY = re.search(r'query += "(.*)"', MANUAL)[1]


def test_the_rules_pass_promtool():
    done = subprocess.run([program("promtool"), "check", "rules", RULES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_autoscaler_policy_runs_and_never_scales_in():
    policy = re.search(r"```hcl\n(.*?)```", MANUAL, re.S)[1]
    assert re.search(r'scaling "builds" \{\s+enabled = true', policy)
    assert re.search(r'strategy "pass-through" \{\s+max_scale_down = 0', policy)


@contextmanager
def prometheus(folder, port, token):
    """Scrapes as the manual says, and yields a function that calls Prometheus's API."""
    config = yaml.safe_load(re.search(r"```yaml\n(scrape_configs:.*?)```", MANUAL, re.S)[1])
    here = {"scheme": "http", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config["scrape_configs"][0] |= here | {"authorization": {"credentials": token}}
    config |= {"global": {"scrape_interval": "2s", "evaluation_interval": "1s"}, "rule_files": [str(RULES)]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]

    def ask(route, **params):
        with suppress(httpx.TransportError):
            reply = client.get(route, params=params)
            assert reply.status_code == 200, (params, reply.text)
            return reply.json()["data"]
        raise AssertionError("Prometheus does not answer.")

    client = httpx.Client(base_url=f"http://{address}/api/v1/", verify=NO_AUTHORITIES)
    with client, subprocess.Popen([program("prometheus"), *flags], cwd=folder) as process:
        try:
            yield ask
        finally:
            process.kill()


def failed_after_slow_starts(numbers):
    now = time.time()
    for number in numbers:
        work = {"namespace": "pay", "job": "test", "name": "main", "allocation": f"a{number}", "node": "n1"}
        yield work | {"type": "allocation.placed", "time": now - 2000}
        yield work | {"type": "allocation.started", "time": now - 2}
        yield work | {"type": "allocation.ended", "time": now - 1, "outcome": "failed"}


def as_grafana_sends(query, namespace):
    return query.replace("$source", ".*").replace("$namespace", namespace).replace("$__rate_interval", "5m")


@pytest.mark.slow
@pytest.mark.one_database
def test_every_query_has_an_answer_and_every_rule_finds_its_trouble(product, tmp_path):
    product.start()
    events = product.client(product.token("ingest", source="nomad"))
    product.python(
        "from dashboard.ledger.models import Source\n"
        "Source.objects.create(name='quiet', kind='pushed', stale_after=5, last_heard_at=1)"
    )
    now, waiting = time.time(), {"type": "work.waiting", "job": "build", "name": "main", "pool": "builds"}
    first = [
        {"type": "node.seen", "time": now - 3000, "node": "n1", "pool": "builds", "max_active": 100},
        waiting | {"time": now - 3000, "namespace": "pay", "count": 599},
        waiting | {"time": now, "namespace": "shop"},
    ]
    events.post("events/", json=[*first, *failed_after_slow_starts([0])]).raise_for_status()
    with prometheus(tmp_path, product.port, product.token("read")) as ask:

        def values(query):
            return [float(row["value"][1]) for row in ask("query", query=query)["result"]]

        def alerts():
            found = [
                alert for alert in ask("alerts")["alerts"] if "error" not in alert["annotations"]["summary"].lower()
            ]
            labels = [alert["labels"] for alert in found]
            return {(a["alertname"], a.get("namespace") or a.get("pool") or a.get("source")) for a in labels}

        eventually(lambda: values("whywait_namespace_delay_seconds_count") == [1])
        events.post("events/", json=list(failed_after_slow_starts(range(1, 21)))).raise_for_status()
        expected = {(f"Whywait{name}", "pay") for name in ("LongWait", "DeepQueue", "SlowStarts", "ManyFailures")}
        expected |= {("WhywaitSourceStale", "quiet"), ("WhywaitNodesWanted", "builds")}
        eventually(lambda: alerts() == expected)

        panels = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"] if panel["type"] != "row"}
        queries = [as_grafana_sends(target["expr"], ".*") for targets in panels.values() for target in targets]
        for query in [*queries, *re.findall(r"```promql\n(.*?)```", MANUAL, re.S)]:
            assert any(value >= 0 for value in values(query)), query
        assert values(as_grafana_sends(panels["Waiting, by reason"][0]["expr"], "shop")) == [1]
        assert values(AUTOSCALER_QUERY) == [1 + 6]
        choices = {}
        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            choices[label] = ask(f"label/{label}/values", **{"match[]": as_grafana_sends(selector, "")})
        assert choices == {"source": ["nomad", "quiet"], "namespace": ["pay", "shop"]}

        product.server.kill()
        eventually(lambda: ("WhywaitDown", None) in alerts())
        [group] = ask("rules")["groups"]
        assert {rule["name"] for rule in group["rules"]} == {"WhywaitDown", *(name for name, _ in expected)}

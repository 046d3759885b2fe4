"""The alert rules, and the dashboard's queries against a real Prometheus that scrapes a loaded server."""

import contextlib
import functools
import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from tests.docker.support import DOCKER, ROOT, check, checker, read_yaml
from tests.server.gateway.support import gateway
from tests.support.serving import ended_if_we_die, free_ports, wait_for

DASHBOARD = json.loads((DOCKER / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in read_yaml("monitoring/alerts.yaml")["groups"]
    for rule in group["rules"]
}
# From the table of GPU metrics in Triton's docs/user_guide/metrics.md. Only a GPU makes them appear.
TRITONS_GPU_METRICS = {"nv_gpu_utilization", "nv_gpu_memory_used_bytes", "nv_gpu_memory_total_bytes"}
# tests/model_repository/test_kernel_fallback.py makes this one appear.
ONLY_AFTER_A_FAULT = {"llm_kernel_fallback"}
GRAFANAS_VALUES = {"$namespace": ".*", "$model": ".*", "$__rate_interval": "10m"}
FLEET = """
version = 1
variants.old.urls = ["{grpc_url}"]
variants.new.urls = ["{http_url}"]
routes = [{{model = "old", split.old = 1}}, {{model = "new", split.new = 1}}]
"""


def metric_names(*queries):
    return set(re.findall(r"\b(?:llm|gateway|nv)_\w+", " ".join(queries)))


def filled(query):
    for variable, value in GRAFANAS_VALUES.items():
        query = query.replace(variable, value)
    return query


class Prometheus:
    def __init__(self, http, port):
        self._http, self._api = http, f"http://127.0.0.1:{port}/api/v1"

    def get(self, route, **parameters):
        response = self._http.get(f"{self._api}/{route}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def query(self, query):
        """Each series' labels and value."""
        found = self.get("query", query=filled(query))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def data(self, query):
        """A scrape that runs late hides the gauges until the next one."""
        return wait_for(functools.partial(self.query, query))

    def has_scraped_both(self):
        with contextlib.suppress(httpx.TransportError, AssertionError):
            return len(self.query("up == 1")) == 2


@contextlib.contextmanager
def scraping(ports, folder, http):
    """With compose's configuration, but faster, and with the ports that `ports` maps its own to."""
    config = read_yaml("monitoring/prometheus.yaml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DOCKER / "monitoring" / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        (static,) = job["static_configs"]
        static["targets"] = [f"127.0.0.1:{ports[target.partition(':')[2]]}" for target in static["targets"]]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (port,) = free_ports(1)
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    command = [checker("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder) as process, ended_if_we_die(process):
        try:
            prometheus = Prometheus(http, port)
            wait_for(prometheus.has_scraped_both)
            yield prometheus
        finally:
            process.kill()


def send_load(http, url):
    for variant in ("old", "new"):
        body = {"model": variant, "prompt": "A prefix of several pages. " * 4, "ignore_eos": True}
        for more in ({"stream": True}, {"temperature": 0}, {"temperature": 0}):
            answer = http.post(f"{url}/v1/completions", json=body | more).raise_for_status()
            rating = {"id": answer.headers["x-request-id"], "rating": "up" if variant == "new" else "down"}
            http.post(f"{url}/feedback", json=rating).raise_for_status()
        assert http.post(f"{url}/v1/completions", json=body | {"prompt": "a" * 3000}).status_code == 400


@pytest.fixture(scope="module")
def prometheus(tiny_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "fleet.toml").write_text(FLEET.format_map(vars(tiny_server)))
    with (
        httpx.Client(timeout=120, trust_env=False) as http,
        gateway("--config", folder / "fleet.toml", "--cache-ttl", 600) as front,
        scraping(
            {"8002": tiny_server.metrics_port, "9000": httpx.URL(front.url).port}, folder, http
        ) as running,
    ):
        # A series that the load itself creates needs a sample before and after some more.
        for seen in (2, 4):
            send_load(http, front.url)
            wait_for(
                lambda seen=seen: running.query(f'sum(gateway_requests_total{{status="400"}}) == {seen}')
            )
        wait_for(lambda: running.query("rate(llm_time_per_output_token_seconds_count[10m]) > 0"))
        yield running


def test_every_dashboard_query_returns_data_with_the_labels_of_its_legend(prometheus):
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            if metric_names(target["expr"]) & TRITONS_GPU_METRICS:
                continue
            for labels, value in prometheus.data(target["expr"]):
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(labels), target
                is_share = panel["fieldConfig"]["defaults"]["unit"] == "percentunit"
                assert 0 <= value < (1.001 if is_share else math.inf), target["expr"]


def test_the_panels_tell_the_variants_apart(prometheus):
    def shown(title, index=0):
        (panel,) = (each for each in DASHBOARD["panels"] if each["title"] == title)
        found = prometheus.data(panel["targets"][index]["expr"])
        return {labels.get("variant"): value for labels, value in found}

    assert shown("Ratings that are up") == {"old": 0, "new": 1}
    assert shown("Ready replicas") == {"old": 1, "new": 1}
    assert shown("Errors by variant") == {"old": 0, "new": 0}
    assert shown("Cache hits", 0)[None] > 0 and shown("Cache hits", 1)[None] > 0


def test_the_dashboards_list_of_models_is_filled(prometheus):
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "model")
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": series})


def test_every_metric_that_is_named_exists(prometheus):
    adapter = (DOCKER / "kubernetes/prometheus-adapter.yaml").read_text().partition("metricsQuery")[2]
    scraped = set(prometheus.get("label/__name__/values"))
    absent = metric_names(*QUERIES, *ALERTS.values(), adapter) - scraped
    assert absent <= TRITONS_GPU_METRICS | ONLY_AFTER_A_FAULT


def test_a_healthy_server_meets_no_alert_of_absence_or_failure(prometheus):
    # The others depend on the machine's speed, or on what other tests have done to the shared server.
    for name in ("Down", "NoReadyReplica", "EngineDown", "VariantErrors", "CanaryRolledBack", "CacheErrors"):
        wait_for(lambda name=name: not prometheus.query(ALERTS[f"Upwell{name}"]))


def test_the_gpu_panels_show_shares_of_each_gpu(tmp_path):
    labels = '{job="upwell-triton",gpu_uuid="GPU-0"}'
    values = {"nv_gpu_utilization": 0.25, "nv_gpu_memory_used_bytes": 20, "nv_gpu_memory_total_bytes": 80}
    queries = [query for query in QUERIES if metric_names(query) & TRITONS_GPU_METRICS]
    assert metric_names(*queries) == set(values)
    test = {
        "input_series": [{"series": name + labels, "values": str(value)} for name, value in values.items()],
        "promql_expr_test": [
            {"expr": f"({filled(query)}) * 1", "exp_samples": [{"labels": labels, "value": 0.25}]}
            for query in queries
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test | {"interval": "1m"}]}))
    check("promtool", "test", "rules", tmp_path / "test.yaml")


def test_every_alert_fires_when_it_should_and_is_in_the_manual():
    check("promtool", "test", "rules", DOCKER / "monitoring/alerts.test.yaml")
    cases = [
        case for test in read_yaml("monitoring/alerts.test.yaml")["tests"] for case in test["alert_rule_test"]
    ]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == set(ALERTS)
    page = (ROOT / "docs/guides/monitoring.md").read_text()
    assert set(re.findall(r"\| `(Upwell\w+)`", page)) == set(ALERTS)

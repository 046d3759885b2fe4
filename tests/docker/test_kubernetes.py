"""The manifests, as kustomize builds them."""

import pytest
import yaml

from tests.docker.support import attempt, check, manifests, pod_of, read_yaml
from upwell_server.gateway.settings import GatewaySettings

OLDEST_KUBERNETES = "1.31"
SERVERS = [("cpu", "upwell"), ("gpu", "upwell"), ("kserve", "upwell-kserve")]
EXIT_SECONDS = 5


def validate(objects, folder):
    (folder / "all.yaml").write_text(yaml.safe_dump_all(objects))
    result = attempt("kubernetes-validate", "--strict", "-k", OLDEST_KUBERNETES, folder / "all.yaml")
    return result.stdout + result.stderr


def test_every_object_fits_kubernetes_schemas(tmp_path):
    # A predictor is a pod, but for these. test_entrypoint.py shows the whole of it to KServe's SDK.
    kserves_own = ("labels", "minReplicas", "maxReplicas")
    spec = {name: value for name, value in pod_of(*SERVERS[2]).items() if name not in kserves_own}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "predictor"}, "spec": spec}
    good = [*manifests("cpu").values(), *manifests("gpu").values(), pod]
    misspelt = pod | {"metadata": {"name": "misspelt"}, "spec": spec | {"volume": []}}
    *passed, failed = validate([*good, misspelt], tmp_path).splitlines()
    # It passes over a kind that it does not know, with only a warning.
    assert [line.split()[0] for line in passed] == ["INFO"] * len(good), passed
    assert failed.startswith("ERROR") and "misspelt" in failed


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_each_selector_finds_its_own_pods_and_no_others(overlay):
    built = manifests(overlay)
    pods = {
        name: each["spec"]["template"]
        for (_, name), each in built.items()
        if "template" in each.get("spec", {})
    }
    assert set(pods) == {"upwell", "upwell-worker", "upwell-redis"}
    for (kind, name), each in built.items():
        if selector := each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            assert [pod for pod in pods if wanted <= pods[pod]["metadata"]["labels"].items()] == [name], kind


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_service_leads_to_the_gateway_alone_which_has_a_key(overlay):
    (port,) = manifests(overlay)["Service", "upwell"]["spec"]["ports"]
    (container,) = pod_of(overlay, "upwell")["containers"]
    assert {"name": port["targetPort"], "containerPort": 9000} in container["ports"]
    key = {"name": "UPWELL_API_KEY", "valueFrom": {"secretKeyRef": {"name": "upwell", "key": "api-key"}}}
    assert key in container["env"]


@pytest.mark.parametrize(("overlay", "name"), SERVERS)
def test_a_pod_has_time_to_drain(overlay, name):
    pod = pod_of(overlay, name)
    _, sleep = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(sleep) + GatewaySettings().drain_timeout + EXIT_SECONDS


@pytest.mark.parametrize(("overlay", "name"), SERVERS)
def test_probes_ask_the_gateway_and_wait_for_its_answer(overlay, name):
    (container,) = pod_of(overlay, name)["containers"]
    for probe, route in {"startupProbe": "ready", "readinessProbe": "ready", "livenessProbe": "live"}.items():
        assert container[probe]["httpGet"] == {"path": f"/health/{route}", "port": "gateway"}
        assert container[probe]["timeoutSeconds"] >= 5


def test_the_gpu_overlay_gives_servers_and_workers_a_gpu():
    for name in ("upwell", "upwell-worker"):
        (container,) = pod_of("gpu", name)["containers"]
        assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == ("upwell:gpu", 1)


def test_the_adapter_gives_the_autoscaler_each_pods_active_and_waiting_requests(tmp_path):
    (rule,) = read_yaml("kubernetes/prometheus-adapter.yaml")["rules"]["custom"]
    (metric,) = manifests("cpu")["HorizontalPodAutoscaler", "upwell"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == rule["name"]["as"]
    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    query = query.replace("<<.LabelMatchers>>", 'namespace="ours",pod=~"a|b"')
    loads = {("ours", "a"): (64, 10), ("ours", "b"): (3, 0), ("theirs", "a"): (7, 7)}
    series = [
        {"series": f'llm_{kind}_requests{{namespace="{namespace}",pod="{pod}"}}', "values": f"{count}x8"}
        for (namespace, pod), counts in loads.items()
        for kind, count in zip(("active", "waiting"), counts, strict=True)
    ]
    wanted = [{"labels": '{pod="a"}', "value": 74}, {"labels": '{pod="b"}', "value": 3}]
    case = {"expr": query, "eval_time": "2m", "exp_samples": wanted}
    test = {"tests": [{"interval": "15s", "input_series": series, "promql_expr_test": [case]}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    check("promtool", "test", "rules", tmp_path / "test.yaml")

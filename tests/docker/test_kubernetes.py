"""The manifests, as kustomize builds them."""

import json
import re

import pytest
import yaml

from tests.docker.support import DOCKER, ROOT, attempt, check, manifests, pod_of, read_yaml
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


def test_the_manuals_kustomization_changes_the_image_and_the_model(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/deployment.md").read_text(), re.DOTALL)
    (tmp_path / "docker").symlink_to(DOCKER)
    (tmp_path / "production").mkdir()
    (tmp_path / "production/kustomization.yaml").write_text(example)
    built = list(yaml.safe_load_all(check("kustomize", "build", tmp_path / "production")))
    (settings,) = (each for each in built if each["kind"] == "ConfigMap")
    assert settings["data"] == {"UPWELL_MODEL": "Qwen/Qwen3-0.6B", "UPWELL_FLAGS": "--max-queue-size 64"}
    # A new name is what rolls the pods.
    name = settings["metadata"]["name"]
    assert ("ConfigMap", name) not in manifests("cpu")
    server, worker = (each["spec"]["template"]["spec"] for each in built if each["kind"] == "Deployment")
    for container in server["containers"] + worker["containers"]:
        assert container["image"] == "registry.example.com/upwell:0.1.0"
        assert container["envFrom"] == [{"configMapRef": {"name": name}}]


@pytest.mark.parametrize(("name", "port"), [("upwell-triton", 8002), ("upwell-gateway", 9000)])
def test_prometheus_scrapes_one_port_of_each_running_server(name, port, tmp_path):
    (job,) = (
        job for job in read_yaml("kubernetes/prometheus.yaml")["scrape_configs"] if job["job_name"] == name
    )
    # Debian's Prometheus is built without discovery in Kubernetes, so these stand for what it would find.
    (discovery,) = job.pop("kubernetes_sd_configs")
    label, value = discovery["selectors"][0]["label"].split("=")
    assert manifests("cpu")["Deployment", "upwell"]["spec"]["template"]["metadata"]["labels"][label] == value
    job["static_configs"] = [
        {
            "targets": [f"127.0.0.1:{each['containerPort']}"],
            "labels": {
                "__meta_kubernetes_namespace": "ours",
                "__meta_kubernetes_pod_name": phase.lower(),
                "__meta_kubernetes_pod_phase": phase,
                "__meta_kubernetes_pod_container_port_name": each["name"],
            },
        }
        for phase in ("Running", "Pending")
        for each in pod_of("cpu", "upwell")["containers"][0]["ports"]
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    # It always waits out its timeout.
    command = ["promtool", "check", "service-discovery", "--timeout=3s"]
    found = json.loads(check(*command, tmp_path / "prometheus.yaml", name))
    (kept,) = (target["labels"] for target in found if target["labels"])
    assert [kept[key] for key in ("instance", "namespace", "pod")] == [f"127.0.0.1:{port}", "ours", "running"]

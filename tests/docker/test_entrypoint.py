"""The images' entry point, on the real server, with the arguments that each platform gives it."""

import copy
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docker.namespace import OUTSIDE, isolated
from tests.docker.support import DOCKER, ROOT, checker, health_check, manifests, pod_of, read_yaml
from upwell_client import Client

ENTRYPOINT = DOCKER / "entrypoint.py"
serve_arguments = runpy.run_path(str(ENTRYPOINT))["serve_arguments"]

# Each further model is a process to start, and no test here calls one.
FEW_MODELS = "--triton-arg=--model-control-mode=explicit " + " ".join(
    f"--triton-arg=--load-model={model}" for model in ("llm", "llm_info", "llm_unary")
)
SAGEMAKER = {"PATH": "", "UPWELL_CLOUD": "sagemaker"}
VERTEX = {
    "UPWELL_CLOUD": "vertex",
    "AIP_MODE": "PREDICTION",
    "AIP_HTTP_PORT": "8085",
    "AIP_HEALTH_ROUTE": "/v1/endpoints/1/deployedModels/2",
    "AIP_PREDICT_ROUTE": "/v1/endpoints/1/deployedModels/2:predict",
}


def container(model, arguments, **variables):
    variables = {"UPWELL_MODEL": model, "UPWELL_FLAGS": FEW_MODELS} | variables
    return isolated([sys.executable, ENTRYPOINT, *arguments], os.environ | variables)


def ports_of(spec):
    return {port["name"]: port["containerPort"] for port in spec["ports"]}


def assert_probes_pass(server, spec):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        route = spec[probe]["httpGet"]
        assert server.request(ports_of(spec)[route["port"]], route["path"])[0] == 200


@pytest.fixture(scope="module")
def continuation(tiny_server):
    """The greedy answer of an ordinary server, prompt included."""
    with Client(tiny_server.grpc_url) as client:
        yield lambda prompt: prompt + client.generate(prompt, max_tokens=8, temperature=0).text


@pytest.mark.parametrize(("key", "keyless_status"), [("key", 401), ("", 200)])
def test_the_deployments_pod_opens_the_gateway_and_the_metrics_alone(tiny_llama, key, keyless_status):
    (spec,) = pod_of("cpu", "upwell")["containers"]
    # Vertex AI's variables alone must not open its port.
    variables = VERTEX | {"UPWELL_CLOUD": "", "UPWELL_API_KEY": key}
    with container(tiny_llama, spec["args"], **variables) as server:
        assert server.open_ports() == set(ports_of(spec).values()) == {9000, 8002}
        assert_probes_pass(server, spec)
        assert server.run(*health_check("cpu")).returncode == 0
        for job in read_yaml("monitoring/prometheus.yaml")["scrape_configs"]:
            (target,) = job["static_configs"][0]["targets"]
            assert server.request(target.partition(":")[2], "/metrics")[0] == 200
        body = {"inputs": "Hello", "parameters": {"max_new_tokens": 4}}
        assert [server.request(9000, "/generate", body, each)[0] for each in (None, key)] == [
            keyless_status,
            200,
        ]
        assert server.stop() == 0


def test_kserves_client_calls_the_inference_service(tiny_llama, continuation):
    service = copy.deepcopy(manifests("kserve")["InferenceService", "upwell-kserve"])
    (spec,) = service["spec"]["predictor"]["containers"]
    service["spec"]["predictor"]["misspelt"] = 1
    ports = ports_of(spec)
    with container(tiny_llama, spec["args"], UPWELL_API_KEY="key") as server:
        assert server.open_ports() == set(ports.values())
        assert_probes_pass(server, spec)
        addresses = f"http://{OUTSIDE}:{ports['http']}", f"{OUTSIDE}:{ports['grpc']}"
        script = Path(__file__).with_name("call_with_kserve.py")
        result = server.run("env", "-i", checker("python"), script, json.dumps(service), *addresses)
    assert result.returncode == 0, result.stderr
    wanted = {"unknown_keys": ["misspelt"], "ready": [True, True], "texts": [continuation("Hello")] * 2}
    assert json.loads(result.stdout.splitlines()[-1]) == wanted


@pytest.mark.parametrize(
    ("variables", "port", "health", "predict"),
    [
        ({"UPWELL_CLOUD": "sagemaker"}, 8080, "/ping", "/invocations"),
        (VERTEX, 8085, VERTEX["AIP_HEALTH_ROUTE"], VERTEX["AIP_PREDICT_ROUTE"]),
    ],
    ids=["sagemaker", "vertex"],
)
def test_a_cloud_gets_its_listener_and_no_other(tiny_llama, continuation, variables, port, health, predict):
    (example,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/guides/deployment.md").read_text(), re.DOTALL)
    body = json.loads(example)
    with container(tiny_llama, ["serve"], **variables) as server:
        assert server.open_ports() == {port}
        assert server.request(port, health)[0] == 200
        assert server.run(*health_check("cpu")).returncode == 0
        status, text = server.request(port, predict, {"inputs": body["inputs"][1:]})
        assert status == 400 and "text_input" in text
        status, text = server.request(port, predict, body)
    assert status == 200, text
    (output,) = (each for each in json.loads(text)["outputs"] if each["name"] == "text_output")
    assert output["data"] == [continuation(body["inputs"][0]["data"][0])]


def test_the_callers_flags_come_last_and_stay_whole():
    variables = {"PATH": "", "UPWELL_MODEL": "a model", "UPWELL_FLAGS": "--chat-template '$(x) y' --dtype=a"}
    *_, flag, value, ours, given, model = serve_arguments(["--dtype=b"], variables)
    assert [flag, value, ours, given, model] == [
        "--chat-template",
        "$(x) y",
        "--dtype=a",
        "--dtype=b",
        "a model",
    ]


def test_composes_server_opens_grpc_for_the_worker_but_not_http(tiny_llama):
    command = read_yaml("compose.yaml")["services"]["upwell"]["command"]
    with container(tiny_llama, command, UPWELL_API_KEY="key") as server:
        assert server.open_ports() == {8001, 8002, 9000}
        assert server.run(*health_check("cpu")).returncode == 0


def test_a_host_of_the_callers_own_is_left_to_upwells_rule():
    assert serve_arguments(["--host", "::"], {"PATH": ""}) == ["--host", "::"]


@pytest.mark.parametrize(("kind", "model"), [("generate", "llm_unary"), ("generate_stream", "llm")])
def test_sagemaker_streams_from_the_model_that_can(tmp_path, kind, model):
    (tmp_path / "tritonserver").touch(0o755)
    variables = SAGEMAKER | {"PATH": str(tmp_path), "SAGEMAKER_TRITON_INFERENCE_TYPE": kind}
    serve_arguments([], variables)
    assert variables["SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"] == model


def test_sagemaker_serves_its_model_folder_unless_told_otherwise():
    assert serve_arguments([], dict(SAGEMAKER))[-1] == "/opt/ml/model"
    assert "/opt/ml/model" not in serve_arguments([], SAGEMAKER | {"UPWELL_MODEL": "other"})


def test_the_triton_of_nvidias_image_is_preferred(tmp_path):
    (tmp_path / "tritonserver").touch(0o755)
    assert f"--tritonserver={tmp_path}/tritonserver" in serve_arguments([], {"PATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"UPWELL_CLOUD": "azure"}, "sagemaker or vertex, not 'azure'"),
        ({"UPWELL_FLAGS": "--chat-template 'open"}, "UPWELL_FLAGS.*quotation"),
        (SAGEMAKER | {"SAGEMAKER_TRITON_INFERENCE_TYPE": "stream"}, "must be infer, generate or"),
        (SAGEMAKER | {"SAGEMAKER_TRITON_INFERENCE_TYPE": "generate_stream"}, "needs Triton 25.03"),
        (VERTEX | {"AIP_PREDICT_ROUTE": ""}, "AIP_PREDICT_ROUTE"),
        (VERTEX | {"AIP_STORAGE_URI": "gs://bucket/model"}, "Cloud Storage.*UPWELL_MODEL"),
    ],
)
def test_a_bad_setting_is_named(variables, cause):
    with pytest.raises(SystemExit, match=cause):
        serve_arguments([], dict(variables))


def test_other_commands_pass_through_with_the_workers_arguments():
    in_a_pod = pod_of("cpu", "upwell-worker")["containers"][0]["args"]
    for arguments in (in_a_pod, read_yaml("compose.yaml")["services"]["worker"]["command"]):
        command = [sys.executable, ENTRYPOINT, *arguments]
        result = subprocess.run(
            command, env=os.environ | {"UPWELL_REDIS": ""}, capture_output=True, text=True
        )
        assert result.stderr == "upwell: give --redis a URL, or set $UPWELL_REDIS\n"

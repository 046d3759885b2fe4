"""The Dockerfiles and the compose files, as far as they can be judged without a Docker engine."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.docker.support import DOCKER, attempt, check, health_check, instructions, last, read_yaml
from upwell_server.inline_images import MAX_SPELLED_BYTES

IMAGES = ["cpu", "gpu"]
SECRETS = {"UPWELL_API_KEY": "key", "GRAFANA_PASSWORD": "password"}


def compose_arguments(*files):
    # A developer's own docker/.env is left out.
    chosen = [f"--file={DOCKER / name}" for name in ("compose.yaml", *files)]
    return ["docker-compose", "--env-file=/dev/null", *chosen, "config", "--format=json"]


def services(*files, **variables):
    return json.loads(check(*compose_arguments(*files), env=SECRETS | variables))["services"]


def published(services):
    return {(port["host_ip"], port["target"]) for each in services.values() for port in each.get("ports", [])}


@pytest.mark.parametrize("image", IMAGES)
def test_hadolint_finds_nothing(image):
    check("hadolint", DOCKER / f"Dockerfile.{image}")


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_is_pinned_unprivileged_and_asks_the_engine(image):
    assert instructions(image)[0][1].split()[0].partition(":")[2][0].isdigit()
    # Kubernetes can tell that a user is not root only from a number.
    assert (last(image, "ARG"), last(image, "USER")) == ("RUN_AS=1000:1000", "$RUN_AS")
    assert health_check(image)[-1] == "http://127.0.0.1:9000/health/ready"
    # Docker takes a list that is not JSON for a shell command, which would get no signals.
    assert json.loads(last(image, "ENTRYPOINT"))[-1] == "/opt/upwell/entrypoint.py"
    assert json.loads(last(image, "CMD")) == ["serve"]


def test_nvidias_start_up_script_does_not_see_that_it_is_on_vertex_ai():
    entry = json.loads(last("gpu", "ENTRYPOINT"))
    before = entry[entry.index("--") + 1 : entry.index("/opt/nvidia/nvidia_entrypoint.sh")]
    given = {"PATH": "/usr/bin:/bin", "AIP_MODE": "PREDICTION", "AIP_HTTP_PORT": "8080"}
    seen = subprocess.check_output([*before, "env"], env=given, text=True)
    assert "AIP_HTTP_PORT" in seen and "AIP_MODE" not in seen


def test_compose_publishes_on_loopback_and_never_tritons_ports():
    consoles = {("127.0.0.1", 9090), ("127.0.0.1", 3000)}
    assert published(services()) == consoles | {("127.0.0.1", 9000)}
    assert published(services(UPWELL_ADDRESS="192.0.2.1")) == consoles | {("192.0.2.1", 9000)}


def test_compose_has_shared_memory_for_images_at_their_limit():
    # A model's pool grows by a whole message, so to nearly two. An LLM has three models that take images.
    size = read_yaml("compose.yaml")["services"]["upwell"]["shm_size"]
    assert int(size[:-2]) * {"mb": 2**20, "gb": 2**30}[size[-2:]] > 3 * 2 * MAX_SPELLED_BYTES


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(missing):
    result = attempt(*compose_arguments(), env=SECRETS | {missing: ""})
    assert result.returncode and missing in result.stderr and "docker/.env" in result.stderr


@pytest.mark.parametrize(("files", "image"), [([], "cpu"), (["compose.gpu.yaml"], "gpu")])
def test_every_file_that_compose_names_exists(files, image):
    found = services(*files)
    build = found["upwell"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DOCKER / f"Dockerfile.{image}"
    mounts = [
        mount for each in found.values() for mount in each.get("volumes", []) if mount["type"] == "bind"
    ]
    # Docker would make an empty folder in place of a missing one.
    assert mounts and all(Path(mount["source"]).is_file() for mount in mounts)
    targets = {mount["target"] for mount in mounts}
    dashboard = found["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    (provider,) = read_yaml("monitoring/grafana/dashboards.yaml")["providers"]
    assert dashboard in targets and Path(dashboard).parent == Path(provider["options"]["path"])
    (rules,) = read_yaml("monitoring/prometheus.yaml")["rule_files"]
    assert f"/etc/prometheus/{rules}" in targets

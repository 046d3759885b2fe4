"""The checkers from docker/install-checkers, and readers of the files in docker/."""

import functools
import json
import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
CHECKERS = DOCKER / ".checkers"


def checker(name):
    assert (CHECKERS / "installed").exists(), "these tests need docker/install-checkers to have run"
    return CHECKERS / ("python/bin/python" if name == "python" else f"bin/{name}")


def attempt(name, *arguments, env=None):
    """Runs a checker, with none of the caller's settings."""
    return subprocess.run(
        [checker(name), *map(str, arguments)],
        env={"PATH": os.defpath} | (env or {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )


def check(name, *arguments, env=None):
    result = attempt(name, *arguments, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_yaml(path):
    return yaml.safe_load((DOCKER / path).read_text())


@functools.cache
def manifests(overlay):
    """What `kubectl apply -k` would send, by kind and name."""
    built = yaml.safe_load_all(check("kustomize", "build", DOCKER / "kubernetes" / overlay))
    return {(each["kind"], each["metadata"]["name"]): each for each in built}


def pod_of(overlay, name):
    if overlay == "kserve":
        return manifests(overlay)["InferenceService", name]["spec"]["predictor"]
    return manifests(overlay)["Deployment", name]["spec"]["template"]["spec"]


def instructions(image):
    """The Dockerfile's pairs of a keyword and the rest, with continued lines joined."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (DOCKER / f"Dockerfile.{image}").read_text()).replace("\\\n", "")
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def last(image, keyword):
    return [rest for found, rest in instructions(image) if found == keyword][-1]


def health_check(image):
    return json.loads(last(image, "HEALTHCHECK").partition("CMD")[2])

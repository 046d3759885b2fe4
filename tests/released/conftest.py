"""What users stored with the first release must open whole. make.py tells how the samples were made.

These tests use only commands and names that the manual shows, so that no redesign has cause to edit them.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.redis_server import redis_server
from tests.support.serving import serve

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Moves into a copy of the samples, and reads a JSON file there."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    return lambda name: json.loads(Path(name).read_bytes())


@pytest.fixture(scope="module")
def redis():
    with redis_server() as server:
        yield server


@pytest.fixture
def restore(redis):
    def restore(stored):
        redis.client.flushall()
        for command in stored["redis"]:
            redis.client.execute_command(*command)

    return restore


@pytest.fixture(scope="module")
def server(redis, tmp_path_factory):
    """Serves the copied and the exported repository."""
    folder = shutil.copytree(SAMPLES, tmp_path_factory.mktemp("released") / "samples")
    flags = ["--no-llm", "--model-repository=copied", "--model-repository=exported"]
    # Completing a configuration starts its model twice.
    flags.append("--triton-arg=--disable-auto-complete-config")
    env = {"UPWELL_REDIS": redis.url, "UPWELL_API_KEY": "ada"}
    with serve(*flags, gateway=True, env=env, cwd=folder) as running:
        yield running

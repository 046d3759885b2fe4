"""Builds a wheel from the source archive with no compiler, and uses it away from the checkout.

To stay quick, each new environment gets its dependencies as links to those of the running one, following the
wheel's own metadata. So a dependency that pyproject.toml leaves out is missing there too.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.serving import serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGE_ROOTS = ["engine", "server", "client", "export"]
BUILD_OUTPUT = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info")
NOT_ACTIVATED = {"PATH": "/usr/bin:/bin", "PYTHONPATH": ""}


def run(*command, cwd="/", **env):
    environment = os.environ | NOT_ACTIVATED | env
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in [*PACKAGE_ROOTS, "model_repository"]:
        shutil.copytree(ROOT / name, folder / name, ignore=BUILD_OUTPUT)
    for name in ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md"]:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def dist(source):
    built = run(sys.executable, "-m", "build", "--no-isolation", cwd=source, CC="/no/cc", CXX="/no/c++")
    assert built.returncode == 0, built.stdout + built.stderr
    return source / "dist"


def dependencies(distribution, extras, upwell, found):
    """Adds to `found` every (distribution name, extra) that `distribution` needs, directly or not."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": each}) for each in extras):
            continue
        name = canonicalize_name(requirement.name)
        needed = {(name, extra) for extra in ["", *requirement.extras]}
        if not needed <= found:
            found |= needed
            installed = upwell if name == "upwell" else importlib.metadata.distribution(name)
            dependencies(installed, ["", *requirement.extras], upwell, found)
    return found


def install(dist, folder, *extras):
    """Returns the `upwell` command of a new environment."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    installed = run(*pip, "install", "--no-deps", "--no-index", "--no-compile", *dist.glob("*.whl"))
    assert installed.returncode == 0, installed.stderr
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (upwell,) = importlib.metadata.distributions(path=[str(site)])
    for name in {name for name, _ in dependencies(upwell, ["", *extras], upwell, set())} - {"upwell"}:
        distribution = importlib.metadata.distribution(name)
        record = distribution.read_text("RECORD").splitlines()
        for entry in {line.split(",")[0].split("/")[0] for line in record} - {"..", "__pycache__"}:
            if not (site / entry).exists():
                (site / entry).symlink_to(distribution.locate_file(entry))
    return folder / "bin/upwell"


@pytest.fixture(scope="module")
def bare_upwell(dist, tmp_path_factory):
    return install(dist, tmp_path_factory.mktemp("bare"))


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_holds_the_packages_and_the_model_repository(source, dist):
    expected = {
        name for root in PACKAGE_ROOTS for name in files_under(source / root) if ".egg-info" not in name
    }
    kernel_sources = {name for name in expected if name.endswith((".cpp", ".h"))}
    expected |= {
        f"upwell_server/model_repository/{name}" for name in files_under(source / "model_repository")
    }
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected - kernel_sources
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        assert kernel_sources and kernel_sources <= {name.split("/", 2)[-1] for name in archive.getnames()}


def test_the_server_extra_serves_and_a_bare_install_generates(dist, bare_upwell, tiny_llama, tmp_path):
    upwell = install(dist, tmp_path / "server", "server")
    with serve(
        tiny_llama, "--device=cpu", command=[upwell], env=NOT_ACTIVATED, cwd="/", gateway=True
    ) as server:
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "ignore_eos": True}
        reply = httpx.post(
            f"{server.gateway_url}/v1/chat/completions", json=chat, timeout=120, trust_env=False
        )
        assert reply.json()["usage"]["completion_tokens"] == 2
        assert server.log.count("slow reference path") == 1
        for url in (server.http_url, server.grpc_url):
            generated = run(bare_upwell, "generate", "Hello", "--url", url, "--max-tokens", "8")
            assert generated.returncode == 0, generated.stderr
            assert generated.stdout.strip()


@pytest.mark.parametrize(("command", "extra"), [("serve", "server"), ("export", "export")])
def test_a_bare_install_names_the_extra_that_a_command_needs(bare_upwell, command, extra):
    refused = run(bare_upwell, command)
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 1
    assert f"needs the [{extra}] extra" in line and str(bare_upwell.parent) in line


def test_the_constraints_pin_every_dependency(dist):
    (upwell,) = importlib.metadata.distributions(path=[str(next(dist.glob("*.whl")))])
    # Two extras are tested in an environment of their own, with TensorFlow's smaller build.
    files = [ROOT / "constraints.txt", ROOT / "tests/extras/requirements.txt"]
    lines = "".join(file.read_text() for file in files).replace("tensorflow-cpu", "tensorflow").splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}
    for requirement in map(Requirement, upwell.requires):
        if requirement.name not in ("upwell", "setuptools"):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement

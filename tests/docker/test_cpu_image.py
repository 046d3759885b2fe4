"""Carries out Dockerfile.cpu without Docker, in a chroot of a new, minimal Debian, and runs the result.

It takes minutes, root and debootstrap, so it runs only with UPWELL_TEST_IMAGE=1. $TORCH_INDEX, if set,
is the build argument. The steps get the host's resolver, certificates and PIP_ variables.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from string import Template

import pytest

from tests.docker.namespace import isolated
from tests.docker.support import ROOT, health_check, instructions, last

pytestmark = pytest.mark.skipif(not os.environ.get("UPWELL_TEST_IMAGE"), reason="set UPWELL_TEST_IMAGE=1")

SUITES = {"debian:12-slim": "bookworm"}
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PIP_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}


class Stage:
    def __init__(self, folder, variables):
        self.folder, self.variables, self.user, self.workdir = folder, dict(variables), "0:0", "/"

    def path(self, inside):
        return self.folder / Path(self.workdir, inside).relative_to("/")

    def command(self, *command, lent=None, setup="", env=None):
        """`lent` maps a path inside to one of the host's. The mounts end with the command."""
        # Docker's own resolver files do not become part of an image either.
        script = ['mount --bind "$0" "$0"; cd "$0"; mount --rbind /dev dev; mount -t proc proc proc']
        for inside, outside in (lent or {}).items():
            target = self.path(inside)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir(exist_ok=True) if Path(outside).is_dir() else target.touch()
            script.append(f"mount --bind -o ro '{outside}' '{target}'")
        script += [setup, 'exec "$@"']
        variables = [f"{name}={value}" for name, value in (self.variables | (env or {})).items()]
        enter = ["chroot", f"--userspec={self.user}", self.folder, "env", "-i", "-C", self.workdir]
        return [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            "\n".join(script),
            self.folder,
            *enter,
            *variables,
            *command,
        ]

    def run(self, script):
        lent = {"/etc/resolv.conf": "/etc/resolv.conf", "/etc/hosts": "/etc/hosts"}
        settings = dict(PIP_SETTINGS)
        for name, value in PIP_SETTINGS.items():
            if value.startswith("/"):
                settings[name] = f"/mnt/{name}"
                lent[settings[name]] = value
        subprocess.run(self.command("sh", "-c", script, lent=lent, env=settings), check=True)


def copy(source, target, owner):
    """A folder's contents, or a file, into the folder `target`."""
    target.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", f"{source}/." if source.is_dir() else source, target], check=True)
    subprocess.run(["chown", "-hR", owner, target if source.is_dir() else target / source.name], check=True)


def write_context(folder):
    """What .dockerignore lets through."""
    everything, *rules = [
        line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"
    ]
    assert everything == "*"
    ignore = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if rule[0] != "!"))
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder


def build(folder):
    context, stages = write_context(folder / "context"), {}
    for keyword, rest in instructions("cpu"):
        words = rest.split()
        match keyword:
            case "FROM":
                name, parent = words[2] if words[1:] else "final", stages.get(words[0])
                variables = parent.variables if parent else {"PATH": DEFAULT_PATH}
                stage = stages[name] = Stage(folder / name, variables)
                if parent:
                    subprocess.run(["cp", "-a", parent.folder, stage.folder], check=True)
                else:
                    suite = SUITES[words[0]]
                    subprocess.run(["debootstrap", "--variant=minbase", suite, stage.folder], check=True)
            case "RUN":
                stage.run(rest)
            case "ENV" | "ARG":
                for name, _, value in (word.partition("=") for word in words):
                    value = Template(value).substitute(stage.variables)
                    stage.variables[name] = os.environ.get(name, value) if keyword == "ARG" else value
            case "USER":
                stage.user = Template(rest).substitute(stage.variables)
            case "WORKDIR":
                stage.workdir = rest
            case "COPY":
                *flags, source, target = words
                options = dict(flag.split("=") for flag in flags)
                origin = stages[options["--from"]].path(source) if "--from" in options else context / source
                copy(origin, stage.path(target), options.get("--chown", "0:0"))
            case _:
                assert keyword in ("EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")
    return stage


@pytest.fixture
def image(tmp_path):
    yield build(tmp_path)
    # It is gigabytes, and pytest would keep it.
    shutil.rmtree(tmp_path)


def test_the_image_serves_as_a_user_on_a_read_only_root(image, tiny_llama, tmp_path):
    assert not image.path("/usr/bin/g++").exists()
    print(subprocess.check_output(["du", "-sm", image.folder, image.path("/opt/upwell")], text=True))
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    subprocess.run(["chmod", "-R", "a+rX", model], check=True)
    # The pods' volumes, and Docker's default for shared memory.
    setup = (
        "for folder in tmp home/upwell dev/shm; do mount -t tmpfs -o size=64m tmpfs $folder; done;"
        'mount -o remount,bind,ro "$0"'
    )
    entry = json.loads(last("cpu", "ENTRYPOINT")) + json.loads(last("cpu", "CMD"))
    settings = {"UPWELL_MODEL": "/mnt/model", "UPWELL_API_KEY": "key", "TINI_SUBREAPER": "1"}
    command = image.command(*entry, lent={"/mnt/model": model}, setup=setup, env=settings)
    with isolated(command, {"PATH": DEFAULT_PATH}) as server:
        assert {process.uids().effective for process in server.processes()} == {1000}
        assert server.run(*image.command(*health_check("cpu"))).returncode == 0
        assert server.open_ports() == set(map(int, last("cpu", "EXPOSE").split()))
        request = {"model": "tgi", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
        status, text = server.request(9000, "/v1/completions", request, key="key")
        assert status == 200 and json.loads(text)["usage"]["completion_tokens"] == 8, text
        assert "reference path" not in server.log
        assert server.stop() == 0

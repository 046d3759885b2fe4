"""Whatever stops the server from starting gets one line that names the cause, and a failing exit code."""

import json
import socket
from pathlib import Path

import pytest

from tests.support.serving import free_ports, serve
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.installation import find_libpython, require_supported
from upwell_server.triton.packaged import packaged_repository


def only_line(log):
    lines = [line for line in log.splitlines() if not line.startswith("upwell: loading ")]
    assert len(lines) == 1 and lines[0].startswith("upwell: "), log
    return lines[0].removeprefix("upwell: ")


def refusal(*arguments, **options):
    with serve(*arguments, wait=False, **options) as server:
        assert server.process.wait(120) > 0
        return only_line(server.log)


@pytest.fixture
def early_refusal(upwell_here):
    """One that comes before Triton starts, and so needs no process of its own."""

    def run(*arguments):
        ports = zip(("http", "grpc", "metrics"), free_ports(3), strict=True)
        done = upwell_here(
            "serve", "--no-gateway", *(f"--{kind}-port={port}" for kind, port in ports), *arguments
        )
        assert done.returncode > 0
        return only_line(done.stdout + done.stderr)

    return run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./no/such/folder"], "there is no folder ./no/such/folder"),
        (["not a/hub/name"], "unknown model not a/hub/name"),
        (["--max-num-seqs", "many"], "--max-num-seqs must be an integer from 1 to"),
        (["--quantization", "int3"], "--quantization must be one of int8"),
        (["--http-port", 8123, "--grpc-port", 8123], "--http-port and --grpc-port are both 8123"),
        (["--host", "a..b"], "--host 'a..b' is not an address"),
        (["--triton-host", "a..b"], "--triton-host 'a..b' is not an address"),
        (["--tritonserver", "/no/such/tritonserver"], "--tritonserver /no/such/tritonserver is not an exec"),
        (["--model-repository", "/no/such/models"], "/no/such/models is not a folder"),
        (["--model-repository", packaged_repository() / "llm"], "is one model"),
        (["--session-ttl", 0], "--session-ttl must be an integer from 1"),
        (["--no-llm"], "add --model-repository DIR"),
        (["gpt2", "--no-llm", "--model-repository", ".", "--enforce-eager"], "take MODEL, --enforce-eager"),
    ],
)
def test_bad_arguments(early_refusal, arguments, cause):
    assert cause in early_refusal(*arguments)


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port", "--metrics-port"])
def test_a_busy_port(early_refusal, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert early_refusal(flag, port) == f"port {port} is in use; choose another with {flag}"


def test_an_unknown_draft_model(tiny_llama):
    assert "./no-draft" in refusal(tiny_llama, "--speculative", "./no-draft")


def test_a_checkpoint_that_the_engine_refuses(tmp_path, tiny_llama):
    for file in Path(tiny_llama).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "t5" in refusal(tmp_path).lower()


def test_a_name_that_two_repositories_share(early_refusal, write_model):
    assert "a model named llm is in both" in early_refusal("--model-repository", write_model("llm"))


def test_a_model_that_raises_does_not_wait_for_the_others(write_model):
    write_model("slow", initialize="time.sleep(600)")
    repository = write_model("broken", initialize="raise ValueError('no \"labels\" file')")
    expected = 'cannot load broken: ValueError: no "labels" file'
    assert refusal("--no-llm", "--model-repository", repository) == expected


def test_a_broken_model_configuration(write_model):
    line = refusal("--no-llm", "--model-repository", write_model("broken", config="input [{"))
    assert "broken/config.pbtxt" in line


def test_a_flag_that_triton_refuses(write_model):
    line = refusal("--no-llm", "--model-repository", write_model(), "--triton-arg=--no-such-flag")
    assert "--no-such-flag" in line


@pytest.mark.parametrize(
    ("platform", "python", "numpy", "cause"),
    [
        ("darwin", "3.12", "1.26.4", "Linux only"),
        ("linux", "3.13", "2.1.0", "needs Python 3.11 or 3.12, and this is 3.13"),
        ("linux", "3.12", "2.1.0", 'under NumPy 2.1.0; run pip install "numpy<2"'),
    ],
)
def test_an_environment_that_the_bundled_triton_cannot_run_in(platform, python, numpy, cause):
    with pytest.raises(LaunchError, match=cause):
        require_supported(platform, python, numpy)


def test_a_python_without_a_shared_library(tmp_path):
    (tmp_path / "libpython3.12.a").touch()
    with pytest.raises(LaunchError, match=r"needs libpython3\.12\.so\.1\.0.*apt install libpython3\.12"):
        find_libpython("3.12", [tmp_path])

import json
import os
import resource
import shutil
import subprocess
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.serving import START_SECONDS, UPWELL, ended_if_we_die, free_ports, serve, wait_for
from upwell_server import network
from upwell_server.launcher.installation import find_installation
from upwell_server.launcher.listeners import Listeners
from upwell_server.launcher.repository import SETTINGS_FILE
from upwell_server.triton.packaged import packaged_repository


def listeners(server):
    connections = (each for process in server.processes() for each in process.net_connections())
    found = {(each.laddr.ip, each.laddr.port) for each in connections if each.status == psutil.CONN_LISTEN}
    # gRPC listens on an IPv4 address through an IPv6 socket.
    return {(address.removeprefix("::ffff:"), port) for address, port in found}


def ports_of(server):
    return server.http_port, server.grpc_port, server.metrics_port, server.gateway_port


def test_the_printed_curl_line_streams_an_answer(smollm_server):
    (line,) = (line for line in smollm_server.log.splitlines() if line.lstrip().startswith("curl "))
    output = subprocess.run(line, shell=True, capture_output=True, text=True, check=True, timeout=120).stdout
    chunks = [json.loads(event.removeprefix("data: "))["text_output"] for event in output.split("\n\n")[:-1]]
    assert len(chunks) > 1
    assert "Newton" in "".join(chunks)


def test_by_default_only_loopback_is_served(tiny_server):
    assert listeners(tiny_server) == {("127.0.0.1", port) for port in ports_of(tiny_server)}


@pytest.mark.parametrize(
    ("host", "triton_host", "has_key", "triton", "metrics"),
    [
        ("0.0.0.0", None, True, "127.0.0.1", "0.0.0.0"),
        ("::", None, True, "127.0.0.1", "::"),
        ("0.0.0.0", None, False, "0.0.0.0", "0.0.0.0"),
        ("0.0.0.0", "localhost", False, "127.0.0.1", "0.0.0.0"),
        ("127.0.0.1", "0.0.0.0", True, "0.0.0.0", "0.0.0.0"),
    ],
)
def test_a_key_keeps_tritons_ports_on_loopback(host, triton_host, has_key, triton, metrics):
    chosen = Listeners.choose(host, triton_host, has_key, [1, 2, 3, 4])
    assert chosen == Listeners((triton, 1), (triton, 2), (metrics, 3), (host, 4))


def test_a_server_with_a_key_few_open_files_and_a_restricted_http_port(write_model):
    flags = ["--no-llm", "--model-repository", write_model(), "--host", "127.0.0.2"]
    flags += ["--global-priority"]
    flags += ["--triton-arg=--http-restricted-api=inference,model-repository,shared-memory,logging,trace:k=v"]
    limited = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *UPWELL]
    with (
        serve(*flags, gateway=True, env={"UPWELL_API_KEY": "secret"}, command=limited) as server,
        httpx.Client(trust_env=False, timeout=60) as http,
    ):
        assert listeners(server) == set(
            zip(["127.0.0.1"] * 2 + ["127.0.0.2"] * 2, ports_of(server), strict=True)
        )
        assert "--global-priority" in server.process_with("--url=").cmdline()
        gateway = f"http://127.0.0.2:{server.gateway_port}"
        assert http.get(f"{gateway}/health/ready").status_code == 200
        assert http.get(f"{gateway}/v1/models").status_code == 401
        assert "nv_inference" in http.get(f"http://127.0.0.2:{server.metrics_port}/metrics").text

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        assert {process.rlimit(psutil.RLIMIT_NOFILE) for process in server.processes()} == {(most, most)}

        url, body = f"{server.http_url}/v2/models/prefix/generate", '{"text_input": ""}'
        page = {"Origin": "http://page.invalid", "Content-Type": "text/plain"}
        assert http.post(url, content=body, headers=page).status_code == 403
        assert http.post(url, content=body, headers={"k": "v"}).status_code == 200


def test_without_a_key_host_moves_every_listener_and_verbose_shows_tritons_log(write_model):
    flags = ["--no-llm", "--model-repository", write_model(), "--host", "127.0.0.2", "--verbose"]
    with serve(*flags, gateway=True) as server:
        assert listeners(server) == {("127.0.0.2", port) for port in ports_of(server)}
        assert f"http://127.0.0.2:{server.http_port}" in server.log
        assert "successfully loaded 'prefix'" in server.log


@pytest.mark.parametrize(
    ("address", "expected"),
    [("0.0.0.0", "127.0.0.1:80"), ("::", "[::1]:80"), ("::1", "[::1]:80"), ("127.0.0.2", "127.0.0.2:80")],
)
def test_printed_addresses_are_ones_that_a_client_can_use(address, expected):
    assert network.authority(address, 80) == expected


def test_another_tritonserver_runs_with_its_own_backends(tmp_path, write_model):
    """The other Triton is the real one, laid out as in NVIDIA's image."""
    root = tmp_path / "tritonserver"
    bundled = find_installation(None, root)
    executable = root / "bin/tritonserver"
    executable.parent.mkdir(exist_ok=True)
    executable.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={root}/lib exec {bundled.command[0]} "$@"\n')
    executable.chmod(0o755)
    with serve("--no-llm", "--model-repository", write_model(), "--tritonserver", executable) as server:
        assert server.is_ready("prefix")
        stubs = [process.cmdline()[0] for process in server.processes() if "triton_python" in process.name()]
        assert stubs == [str(root / "backends/python/triton_python_backend_stub")]


def test_the_repository_loads_in_a_tritonserver_that_the_user_starts(tmp_path, tiny_llama):
    repository = shutil.copytree(packaged_repository(), tmp_path / "models")
    (repository / SETTINGS_FILE).write_text(json.dumps({"model": tiny_llama, "max_model_len": 32}))
    triton = find_installation(None, tmp_path)
    (port, metrics_port) = free_ports(2)
    flags = [f"--model-repository={repository}", "--allow-grpc=false", "--exit-timeout-secs=10"]
    flags += ["--http-address=127.0.0.1", f"--http-port={port}", f"--metrics-port={metrics_port}"]
    flags += ["--metrics-address=127.0.0.1"]
    process = subprocess.Popen([*triton.command, *flags], env=os.environ | triton.environment)
    with ended_if_we_die(process), ExitStack() as cleanup:
        cleanup.callback(process.kill)
        address = f"127.0.0.1:{port}"
        wait_for(
            lambda: process.poll() is not None or network.answers(address, "/v2/health/ready"), START_SECONDS
        )
        request = {
            "text_input": "abcd",
            "max_tokens": 99,
            "ignore_eos": True,
            "return_num_output_tokens": True,
        }
        response = httpx.post(f"http://{address}/v2/models/llm/generate", json=request, timeout=60)
        assert response.json()["num_output_tokens"] == 32 - 4
        process.terminate()
        assert process.wait(60) == 0

import sys

import httpx

from tests.support.serving import serve, wait_for


def prefix_of(server, model):
    response = httpx.post(
        f"{server.http_url}/v2/models/{model}/generate", json={"text_input": ""}, timeout=60
    )
    return response.json()["text_output"]


def test_several_repositories_run_on_our_interpreter_whatever_the_path(write_model):
    first = write_model("first", repository="my models; $HOME")
    second = write_model("second", repository="others")
    arguments = ["--no-llm", "--model-repository", first, "--model-repository", second.name]
    with serve(*arguments, env={"PATH": "/usr/bin:/bin"}, cwd=second.parent) as server:
        assert prefix_of(server, "first") == prefix_of(server, "second") == sys.prefix
        assert wait_for(lambda: server.metric("nv_inference_request_success", model="first")) == 1
        assert not server.is_ready("llm")
        assert len(server.log.splitlines()) == 4


def test_triton_arguments_allow_explicit_model_control(write_model):
    write_model("first")
    with serve("--no-llm", "--model-repository", write_model("second"), models=["first"]) as server:
        assert server.is_ready("first") and not server.is_ready("second")
        server.load("second")
        server.unload("first")
        assert server.is_ready("second") and not server.is_ready("first")

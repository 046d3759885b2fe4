import inspect
import subprocess
import sys

import numpy as np
import pytest

import upwell_client
from tests.support.serving import free_ports
from upwell_client import AsyncClient, Client, DeadlineExceeded, InvalidArgument, UnknownModel, Unreachable

ONE = {"integers": np.array([1])}


@pytest.fixture
def client(connect, plain_server):
    return connect(plain_server)


def test_arrays_come_back_as_they_went(client):
    inputs = {
        "floats": np.array([[1.5, np.nan, -np.inf], [0, 2, 3]], np.float32).T,
        "halves": np.array([0.5, 65504], np.float16),
        "integers": np.array([2**63 - 1, -1], ">i8"),
        "flags": np.array([True, False]),
    }
    strings = np.array([["猫🙂", ""], [b"\xff\0", "a\nb"]], dtype=object)
    outputs = client.infer("echo", inputs | {"strings": strings}, version=1)
    for name, array in inputs.items():
        np.testing.assert_array_equal(outputs[f"same_{name}"], array)
        assert outputs[f"same_{name}"].dtype.name == array.dtype.name
        assert outputs[f"same_{name}"].flags.writeable
    assert outputs["same_strings"].tolist() == [["猫🙂".encode(), b""], [b"\xff\0", b"a\nb"]]


@pytest.mark.parametrize("shape", [(0, 3), (1300, 1000)], ids=["empty", "past gRPC's default 4 MB"])
def test_only_the_named_outputs_come_back(client, shape):
    floats = np.random.default_rng(0).random(shape, np.float32)
    outputs = client.infer("echo", ONE | {"floats": floats}, outputs=["same_floats"])
    assert list(outputs) == ["same_floats"]
    np.testing.assert_array_equal(outputs["same_floats"], floats, strict=True)


def test_a_wrong_tensor_is_named(client):
    for inputs, cause in [
        ({"integers": np.array([1], np.int32)}, "integers.*INT32"),
        ({"integers": np.array([[1]])}, "shape.*integers"),
        ({"integers": [1]}, "integers must be a NumPy array"),
        ({"integers": np.array([1j])}, "integers has the dtype complex128"),
        ({"strings": np.array([[None]])}, "strings must hold text"),
        ({"nonesuch": np.array([1])}, "nonesuch"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            client.infer("echo", inputs)


def test_the_code_that_starts_a_message_sets_the_type(client):
    for message, kind, text in [
        ("INVALID_ARG: a: b", "InvalidArgument", "a: b"),
        ("UNAVAILABLE: full", "Unavailable", "full"),
        ("DEADLINE_EXCEEDED: late", "DeadlineExceeded", "late"),
        ("CANCELLED: gone", "Cancelled", "gone"),
        ("INTERNAL: broke", "InternalError", "broke"),
        ("in ensemble 'outer', UNAVAILABLE: full", "Unavailable", "full"),
        ("Stub process 'a' is not healthy.", "InternalError", "Stub process 'a' is not healthy."),
    ]:
        with pytest.raises(getattr(upwell_client, kind)) as unary:
            client.infer("echo", {"text_input": np.array([message])})
        # Over HTTP, every one of these has status 400.
        with pytest.raises(getattr(upwell_client, kind)) as streamed:
            client.generate(message, model="echo")
        assert str(unary.value) == str(streamed.value) == text
    with pytest.raises(upwell_client.InternalError, match=r"^no code"):
        client.infer("echo", {"text_input": np.array(["no code, though UNAVAILABLE: is in it"])})


def test_an_unknown_model_or_version(client):
    for name in ["nonesuch", "a b?c#d", "echo/versions/1", "..", "猫"]:
        assert not client.is_ready(name)
        with pytest.raises(UnknownModel):
            client.infer(name, ONE)
        with pytest.raises(UnknownModel):
            client.metadata(name)
        with pytest.raises(UnknownModel):
            client.generate("Hello", model=name)
    with pytest.raises(UnknownModel):
        client.infer("echo", ONE, version=2)


def test_a_call_can_outlast_the_default_timeout(connect, plain_server):
    client = connect(plain_server, timeout=0.02)
    slow = ONE | {"delay": np.array([0.1])}
    with pytest.raises(DeadlineExceeded):
        client.infer("echo", slow)
    assert client.infer("echo", slow, timeout=60)["same_integers"] == [1]


def test_readiness_listing_and_metadata(client):
    assert client.is_ready()
    assert client.is_ready("echo")
    assert client.models() == ["echo", "words_text"]
    metadata = client.metadata("words_text")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "text", "datatype": "BYTES", "shape": [-1, 1]}]


def test_texts_are_split_into_the_batches_that_the_model_takes(client):
    texts = ["a", "a b c", "", "猫 b", "a b c d"]
    results = client.classify("words_text", texts)
    assert [result.label for result in results] == ["short", "long", "short", "short", "long"]
    assert results[1].probabilities == {"short": 0.25, "long": 0.75}
    embeddings = client.embed("words_text", texts)
    assert embeddings.vectors.tolist() == [[1, 1], [3, 5], [0, 0], [2, 5], [4, 7]]
    assert embeddings.num_input_tokens == [1, 3, 0, 2, 4]
    assert client.embed("words_text", "not letters").vectors.tolist() == [[2, 11]]
    with pytest.raises(InvalidArgument, match="at least one text"):
        client.embed("words_text", [])
    with pytest.raises(InvalidArgument, match="not an exported text classifier"):
        client.classify("echo", texts)


def test_a_port_without_tritons_protocol_is_unreachable(connect, protocol, plain_server):
    other_port = plain_server.grpc_port if protocol == "http" else plain_server.http_port
    for port in (*free_ports(1), other_port):
        client = connect(f"127.0.0.1:{port}")
        assert not client.is_ready()
        with pytest.raises(Unreachable, match=str(port)):
            client.models()
        with pytest.raises(Unreachable, match=str(port)):
            client.generate("Hello")


@pytest.mark.parametrize("path", ["", "/v1"])
def test_the_gateways_url_is_told_apart_from_tritons(tiny_server, path):
    with Client(tiny_server.gateway_url + path) as client:
        for call in (client.info, client.models, lambda: client.generate("Hello")):
            with pytest.raises(Unreachable, match="is not Triton's HTTP port"):
                call()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:8000",
        "ftp://127.0.0.1",
        "grpc://127.0.0.1",
        "http://127.0.0.1:x",
        "http://",
        "http://a b",
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidArgument, match="URL"):
        Client(url)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(InvalidArgument, match="timeout must be"):
        AsyncClient(timeout=timeout)


def test_both_clients_have_the_same_calls():
    def calls(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods if name[0] != "_"}

    assert calls(Client) == calls(AsyncClient)


def test_the_commands_need_only_the_bare_install():
    script = """
import sys, upwell_server.cli.bench, upwell_server.cli.generate, upwell_client.grpc_transport
print({"torch", "transformers", "gevent", "zmq", "upwell_engine"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"

"""Calls the models as their users do: plain tritonclient, and plain HTTP."""

import json
import queue
from dataclasses import dataclass

import httpx
import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support.serving import wait_for

SECONDS = 90
HTTP = httpx.Client(timeout=SECONDS, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
_DECLARED = {}
_OPEN = set()


def tensors(server, model, values, protocol=grpc):
    """Takes types from the model's metadata and pads shapes with ones, as perf_analyzer does."""
    if model not in _DECLARED:
        _DECLARED[model] = {
            t["name"]: t for t in HTTP.get(f"{server.http_url}/v2/models/{model}").json()["inputs"]
        }
    inputs = []
    for name, value in values.items():
        datatype, rank = _DECLARED[model][name]["datatype"], len(_DECLARED[model][name]["shape"])
        value = json.dumps(value) if isinstance(value, dict) else value
        array = np.array(value, triton_to_np_dtype(datatype), ndmin=rank)
        inputs.append(protocol.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array))
    return inputs


def _plain(array):
    return (np.vectorize(bytes.decode, otypes=[object])(array) if array.dtype == object else array).tolist()


def _outputs(result):
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]]
        if isinstance(response, dict)
        else [o.name for o in response.outputs]
    )
    return {name: _plain(result.as_numpy(name)) for name in names}


def infer(server, model, protocol=grpc, **values):
    address = server.grpc_address if protocol is grpc else server.http_address
    with protocol.InferenceServerClient(address) as client:
        return _outputs(client.infer(model, tensors(server, model, values, protocol)))


@dataclass(eq=False)
class Stream:
    """One request on a gRPC stream of its own. It ends only at a final flag on a data response."""

    client: grpc.InferenceServerClient
    arrivals: queue.SimpleQueue
    ended: bool = False

    def next(self):
        result, error = self.arrivals.get(timeout=SECONDS)
        if error:
            self.ended = True
            raise error
        self.ended = result.get_response().parameters["triton_final_response"].bool_param
        return _outputs(result)

    def rest(self):
        responses = []
        try:
            while not self.ended:
                responses.append(self.next())
        finally:
            self.cancel()
        return responses

    def text(self):
        return "".join(response["text_output"][0] for response in self.rest())

    def error(self):
        try:
            responses = self.rest()
        except InferenceServerException as error:
            return error.message()
        raise AssertionError(f"no error, but {responses[-1]}")

    def cancel(self):
        _OPEN.discard(self)
        # Triton 2.51 can leak a request whose cancel crosses its last response, and then never unloads.
        self.client.stop_stream(cancel_requests=not self.ended)
        self.client.close()


def start(server, model, *, parameters=None, outputs=None, **values):
    client, arrivals = grpc.InferenceServerClient(server.grpc_address), queue.SimpleQueue()
    client.start_stream(lambda result, error: arrivals.put((result, error)))
    requested = outputs and [grpc.InferRequestedOutput(name) for name in outputs]
    client.async_stream_infer(model, tensors(server, model, values), outputs=requested, parameters=parameters)
    _OPEN.add(stream := Stream(client, arrivals))
    return stream


def cancel_open_streams():
    for stream in list(_OPEN):
        stream.cancel()


def post(server, model, route="generate", **body):
    return HTTP.post(f"{server.http_url}/v2/models/{model}/{route}", json=body)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def generate(server, model, **body):
    response = post(server, model, **body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def events(text):
    return [strict_json(line.removeprefix("data: ")) for line in text.split("\n") if line]


def wait_until_idle(server):
    gauges = ("llm_active_requests", "llm_waiting_requests", "llm_kv_blocks_used")
    wait_for(lambda: server.metric("llm_kv_blocks_total") and not any(map(server.metric, gauges)))

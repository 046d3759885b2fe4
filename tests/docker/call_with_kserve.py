"""Run by the checkers' Python: KServe's own SDK reads an InferenceService, and calls what it describes.

Arguments: the InferenceService as JSON, Triton's HTTP URL, and its gRPC address.
"""

import asyncio
import json
import sys

import kserve
import numpy


def unknown_keys(value, kind):
    """Kubernetes' own kinds are left to its schemas."""
    model = getattr(kserve.models, kind, None)
    if model is None:
        return []
    kinds = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
    return [
        unknown
        for key, inner in value.items()
        for unknown in (unknown_keys(inner, kinds[key]) if key in kinds else [key])
    ]


def request():
    texts = {"text_input": "Hello", "sampling_parameters": '{"max_tokens": 8, "temperature": 0}'}
    inputs = [kserve.InferInput(name, [1], "BYTES") for name in texts]
    for tensor, text in zip(inputs, texts.values(), strict=True):
        tensor.set_data_from_numpy(numpy.array([text.encode()], dtype=object), binary_data=True)
    return kserve.InferRequest("llm_unary", inputs)


def text_of(response):
    (text,) = next(each for each in response.outputs if each.name == "text_output").as_numpy()
    return text.decode() if isinstance(text, bytes) else text


async def main(service, url, address):
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=120))
    grpc = kserve.InferenceGRPCClient(address, timeout=120)
    result = {
        "unknown_keys": unknown_keys(json.loads(service), "V1beta1InferenceService"),
        "ready": [await rest.is_model_ready(url, "llm_unary"), await grpc.is_model_ready("llm_unary")],
        "texts": [
            text_of(await rest.infer(url, request(), "llm_unary")),
            text_of(await grpc.infer(request())),
        ],
    }
    print(json.dumps(result))


asyncio.run(main(*sys.argv[1:]))

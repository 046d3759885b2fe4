"""Each kind of archive in a real TorchServe, against the same export in a real Triton."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
import tritonclient.grpc
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer
from tritonclient.utils import np_to_triton_dtype

from tests.export.sources import VISION_OPTIONS, Centred, Vision, seeded, write_encoder
from tests.support.pictures import data_url, file_of, picture, png
from tests.support.serving import serve
from tests.support.torchserve import torchserve
from upwell_export import export

pytestmark = pytest.mark.timeout(900)

TEXTS = ["A warm film.", "猫🙂 naïve", "It drags on and on. " * 40]
JSON = {"content-type": "application/json"}
IMAGE = {name: value.numpy() for name, value in VISION_OPTIONS["example_inputs"].items()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    sources, store = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("store")
    classifier = transformers.AutoModelForSequenceClassification
    write_encoder(sources / "classifier", classifier, id2label={0: "bad", 1: "fair", 2: "très bon"})
    write_encoder(sources / "reranker", classifier, num_labels=1)
    write_encoder(sources / "embedder")
    embedder = SentenceTransformer(str(sources / "embedder"), device="cpu", prompts={"query": "Find: "})
    embedder.save(str(sources / "embedder"), create_model_card=False)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=4)
    seeded(lambda: transformers.ResNetForImageClassification(config)).save_pretrained(sources / "resnet")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (sources / "resnet/preprocessor_config.json").write_text(json.dumps(processor))
    shared = {"repository": store, "format": "torchserve", "method": "trace"}
    for source in sources.iterdir():
        export(source, name=source.name, **shared)
    export(seeded(Vision), name="vision", **shared, **VISION_OPTIONS)
    export(Centred(), name="centred", **shared, example_inputs=torch.eye(3))
    return store


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
    with torchserve(store, tmp_path_factory.mktemp("torchserve")) as running:
        for archive in store.iterdir():
            running.load(archive.name)
        yield running


@pytest.fixture(scope="module")
def triton(store, tmp_path_factory):
    """Gives Triton's outputs. An archive's `models` folder is a Triton repository."""
    folder = tmp_path_factory.mktemp("unpacked")
    for archive in store.iterdir():
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)

    def infer(model, **inputs):
        tensors = []
        for name, value in inputs.items():
            if isinstance(value, list):
                value = np.array(
                    [[each.encode() if isinstance(each, str) else each] for each in value], object
                )
            tensors.append(tritonclient.grpc.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
            tensors[-1].set_data_from_numpy(value)
        result = client.infer(model, tensors, client_timeout=120)
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    with (
        serve("--no-llm", "--model-repository", folder / "models") as running,
        tritonclient.grpc.InferenceServerClient(running.grpc_address) as client,
    ):
        yield infer


def post(server, model, **request):
    return server.inference.post(f"/predictions/{model}", **request)


def assert_same(reply, expected):
    assert reply.status_code == 200, reply.text
    assert reply.json().keys() == expected.keys()
    for name, value in reply.json().items():
        if expected[name].dtype == object:
            assert np.ravel(value).tolist() == [each.decode() for each in expected[name].ravel()]
        else:
            assert_allclose(np.squeeze(value), np.squeeze(expected[name]), atol=1e-5)


def as_json(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("model", "ensemble", "inputs"),
    [
        ("classifier", "text", {"text": TEXTS}),
        ("embedder", "text", {"text": TEXTS}),
        ("embedder", "text", {"text": TEXTS, "prompt_name": "query"}),
        ("reranker", "pair", {"query": "Which film?", "document": TEXTS}),
        ("resnet", "image", {"image": [data_url(seed, 50, 40 + seed) for seed in range(3)]}),
    ],
)
def test_texts_pairs_and_images_get_tritons_answers(server, triton, model, ensemble, inputs):
    rows = {name: value if isinstance(value, list) else [value] * 3 for name, value in inputs.items()}
    assert_same(post(server, model, json=inputs), triton(f"{model}_{ensemble}", **rows))


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("classifier", {"input_ids": np.array([[5, 6, 7], [8, 9, 10]])}),
        ("vision", IMAGE),
        ("centred", {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}),
    ],
)
def test_tensors_get_tritons_answers(server, triton, model, inputs):
    expected = triton(model, **{k: v[:, None] if v.ndim == 1 else v for k, v in inputs.items()})
    assert_same(post(server, model, json=as_json(inputs)), expected)
    assert_same(post(server, model, content=json.dumps(as_json(inputs)).encode("utf-8-sig")), expected)


def test_each_way_of_sending_one_text_or_image_gives_the_same(server, triton):
    text, jpeg = TEXTS[1], file_of(picture(), "JPEG")
    for request in [
        {"content": text},
        {"content": text.encode("utf-8-sig"), "headers": {"content-type": "text/plain; charset=utf-8"}},
        {"content": json.dumps({"text": text})},
        {"json": text},
        {"data": {"text": text}},
        {"files": {"data": text.encode()}},
    ]:
        assert_same(reply := post(server, "classifier", **request), triton("classifier_text", text=[text]))
    assert isinstance(reply.json()["label"], str) and np.shape(reply.json()["probabilities"]) == (3,)
    assert_same(post(server, "resnet", content=jpeg), triton("resnet_image", image=[jpeg]))
    assert_same(post(server, "resnet", files={"data": png()}), triton("resnet_image", image=[png()]))


def test_a_text_that_looks_like_json_stays_text(server, triton):
    for text, headers in [('{"text": "a"}', {"content-type": "text/plain"}), ('{"a": 1}', {}), ("[1]", {})]:
        assert_same(
            post(server, "classifier", content=text, headers=headers), triton("classifier_text", text=[text])
        )


def test_a_form_gives_a_prompt_and_chooses_outputs(server, triton):
    reply = post(server, "embedder", data={"text": "fish", "prompt_name": "query", "outputs": "embedding"})
    prompted = triton("embedder_text", text=["fish"], prompt_name=["query"])
    assert_same(reply, {"embedding": prompted["embedding"]})
    assert reply.json()["embedding"] != post(server, "embedder", content="fish").json()["embedding"]


def test_the_management_api_shows_batching_and_labels(server):
    (described,) = server.management.get("/models/classifier", params={"customized": "true"}).json()
    assert described["batchSize"] == 64
    assert described["customizedMetadata"]["classifier_text"]["labels"] == ["bad", "fair", "très bon"]


def test_bad_requests_fail_alone_in_their_batch(server, triton):
    bad = [
        ({"content": b"\xff\xfe"}, "not UTF-8"),
        ({"content": b'{"text": "\\ud800"}', "headers": JSON}, "not UTF-8"),
        ({"content": b'{"text": ', "headers": JSON}, "not JSON"),
        ({"content": b"[" * 100_000, "headers": JSON}, "not JSON"),
        ({"content": b""}, "no input"),
        ({"json": {"txet": "a"}}, "has 'txet', and this model takes text; or input_ids"),
        ({"json": {"text": [1]}}, "must be a string"),
        ({"json": {"text": []}}, "from 1 to 64 rows, not 0"),
        ({"json": {"text": ["a"] * 65}}, "from 1 to 64 rows, not 65"),
        ({"json": {"text": "a", "outputs": ["nothing"]}}, "outputs must name some of label"),
        ({"json": {"input_ids": [[1, 2], [3]]}}, "rows of the same length"),
        ({"json": {"input_ids": [1, 2]}}, "shape [2], and must have [-1, -1]"),
        ({"json": {"input_ids": [[1.5]]}}, "does not fit int64"),
        ({"json": {"input_ids": [["1"]]}}, "array of int64"),
        ({"json": {"input_ids": [[9999]]}}, "outside the range"),
    ]
    ids = np.array([[5, 6, 7]])
    good = [({"content": text}, triton("classifier_text", text=[text])) for text in TEXTS]
    good.append(({"json": {"input_ids": ids.tolist()}}, triton("classifier", input_ids=ids)))
    cases = [*good[:2], *bad, *good[2:]]
    # No request is answered until all of them have filled the one batch.
    server.load("classifier.mar", model_name="together", batch_size=len(cases), max_batch_delay=600_000)
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda case: post(server, "together", **case[0]), cases))
    for reply, (_, expected) in zip(replies, cases, strict=True):
        if isinstance(expected, str):
            assert reply.status_code == 400 and expected in reply.json()["message"], reply.text
        else:
            assert_same(reply, expected)


@pytest.mark.parametrize(
    ("model", "body", "cause"),
    [
        ("resnet", png()[:60], "image"),
        ("reranker", {"query": ["a", "b"], "document": ["c"]}, "same length"),
        ("embedder", {"text": "a", "prompt_name": "unknown"}, "query"),
        ("vision", as_json(IMAGE | {"image": IMAGE["image"] + 256.0}), "does not fit uint8"),
        ("centred", [[1e300, 0, 0]], "does not fit float32"),
    ],
    ids=range(5),
)
def test_a_bad_input_is_refused_with_its_cause(server, model, body, cause):
    reply = post(server, model, **{"content" if isinstance(body, bytes) else "json": body})
    assert reply.status_code == 400 and cause in reply.json()["message"], reply.text


def test_an_answer_too_large_for_torchserve_is_refused_and_the_worker_lives(server):
    def worker():
        return server.management.get("/models/vision").json()[0]["workers"][0]["pid"]

    before, inputs = worker(), {"image": np.ones((1, 3, 700, 700), int).tolist(), "gain": [1]}
    reply = post(server, "vision", json=inputs)
    assert reply.status_code == 400 and "max_response_size" in reply.json()["message"]
    reply = post(server, "vision", json=inputs | {"outputs": ["scores", "total"]})
    assert list(reply.json()) == ["scores", "total"] and worker() == before

"""Every kind of export, unedited, on one real Triton server."""

import io
import re
import shutil
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.export import sources
from tests.export.ensembles import MINILM, column, image_file, write_bert, write_image_classifier
from tests.export.sources import SST2, VISION_OPTIONS, seeded
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.serving import UPWELL, serve
from upwell_client import Client
from upwell_export import export, onnx_graph

pytestmark = pytest.mark.timeout(600)

EXAMPLE = Path(__file__).parents[3] / "examples/text_encoder"
TEXTS = [
    "A warm, funny and moving film.",
    "Dreadful.",
    "",
    "猫🙂 Café [SEP] naïve",
    "It drags on and on. " * 120,
]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def example_output(repository, tmp_path_factory):
    weights = tmp_path_factory.mktemp("trained") / "lstm.safetensors"
    training = output_of(sys.executable, EXAMPLE / "train.py", "--output", weights)
    options = ["--weights", weights, "--name", "text_encoder", "--repository", repository]
    return training, output_of(*UPWELL, "export", f"{EXAMPLE}/model.py:build", *options)


@pytest.fixture(scope="module")
def sst2(tmp_path_factory):
    """SST-2's architecture, tokenizer and labels, with tiny random weights."""
    folder = tmp_path_factory.mktemp("sst2")
    config = transformers.AutoConfig.from_pretrained(
        SST2, dim=32, hidden_dim=64, n_heads=4, n_layers=2, initializer_range=0.2
    )
    seeded(lambda: transformers.AutoModelForSequenceClassification.from_config(config)).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(SST2).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def classify(sst2):
    return transformers.pipeline("text-classification", sst2)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return write_image_classifier(tmp_path_factory.mktemp("vit"), transformers.ViTImageProcessorPil(size=32))


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    layers = [modules.Transformer(write_bert(folder / "base")), modules.Pooling(32, include_prompt=False)]
    model = SentenceTransformer(modules=layers, prompts={"a": "Query: ", "b": "A b"}, default_prompt_name="b")
    model.save(str(folder), create_model_card=False)
    return str(folder)


@pytest.fixture(scope="module")
def server(repository, example_output, sst2, gpt2, vit, prompted):
    export(vit, name="vit", repository=repository)
    export(prompted, name="prompted", repository=repository, method="trace")
    export(sst2, name="sst2", repository=repository)
    export(MINILM, name="minilm", repository=repository, optimize=True)
    export(gpt2, name="gpt2", repository=repository)
    export(
        seeded(sources.Vision), name="vision", repository=repository, format="torchscript", **VISION_OPTIONS
    )
    export(sources.Centred(), name="centred", repository=repository, example_inputs=torch.eye(3))
    export(f"{EXAMPLE}/model.py:build", name="text_encoder", repository=repository)  # Version 2, untrained.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_graph, "MAX_INLINE_BYTES", 0)
        table = torch.nn.Embedding.from_pretrained(torch.arange(2000.0).view(1000, 2))
        export(table, name="external", repository=repository, example_inputs=torch.tensor([[1, 2]]))
    shutil.copytree(Path(__file__).with_name("format_1"), repository / "format_1")
    with serve("--no-llm", "--model-repository", repository) as running:
        yield running


def as_tensors(inputs):
    tensors = []
    for name, value in inputs.items():
        array = np.asarray(value)
        tensors.append(tritonclient.grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    return tensors


def infer(server, model, outputs=None, **inputs):
    wanted = outputs and [tritonclient.grpc.InferRequestedOutput(name) for name in outputs]
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        result = client.infer(model, as_tensors(inputs), outputs=wanted, client_timeout=120)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


@pytest.fixture(scope="module")
def minilm():
    return transformers.AutoModel.from_pretrained(MINILM).requires_grad_(False)


def test_the_example_learns_and_version_1_answers_plain_tritonclient(server, example_output):
    training, report = example_output
    accuracies = [float(figure) for figure in re.findall(r"accuracy (\S+)", training)]
    assert accuracies[0] < 0.7 < 0.95 < accuracies[-1]
    for figure in ("max difference", "MSE", "cosine", "File size:", "p50", "p95", "p99"):
        assert re.search(rf"{figure} \d", report)
    for text, label in [
        ("the plot is not dull", "positive"),
        ("the cast is good but the pace is poor", "negative"),
    ]:
        assert output_of(
            sys.executable, EXAMPLE / "call.py", text, "--address", server.http_address
        ).startswith(label)


def test_the_classifier_matches_transformers(server, classify):
    expected = classify(TEXTS, top_k=None, truncation=True)
    assert {scores[0]["label"] for scores in expected} == {"NEGATIVE", "POSITIVE"}
    for url in (server.http_url, server.grpc_url):
        with Client(url) as client:
            for result, scores in zip(client.classify("sst2_text", TEXTS), expected, strict=True):
                assert result.label == scores[0]["label"]
                assert result.probabilities == pytest.approx(
                    {s["label"]: s["score"] for s in scores}, abs=1e-4
                )


def test_embeddings_match_transformers_at_the_checkpoints_own_length(server, minilm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoded = [tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.cat([minilm(**each)[0].mean(dim=1) for each in encoded]))
    for url in (server.http_url, server.grpc_url):
        with Client(url) as client:
            result = client.embed("minilm_text", TEXTS)
        assert_allclose(result.vectors, expected, atol=1e-5)
        assert result.num_input_tokens == [each.input_ids.numel() for each in encoded]
    assert result.num_input_tokens[-1] == 256


def test_a_prompt_is_the_default_or_the_one_named(server, prompted):
    reference = SentenceTransformer(prompted)
    with Client(server.http_url) as client:
        for name in (None, "a", "document"):
            found = client.embed("prompted_text", TEXTS, prompt_name=name).vectors
            assert_allclose(found, reference.encode(TEXTS, prompt_name=name), atol=1e-4)
    with pytest.raises(
        InferenceServerException, match="prompt_name is one of query, document, a, b, not 'c'"
    ):
        infer(server, "prompted_text", text=column(["fine"]), prompt_name=column(["c"]))


def test_images_match_the_pipeline_and_a_bad_one_fails_alone(server, vit):
    good = [image_file(50 + index, 70, "JPEG") for index in range(6)]
    PIL.Image.new("1", (12_000, 12_000)).save(huge := io.BytesIO(), "PNG")
    bad = {
        "is damaged or cut short": image_file(200, 200)[:3000],
        "is not an image": b"%PDF-1.7\n\xe2\xe3",
        "is 12000 by 12000 pixels": huge.getvalue(),
        "is empty": b"",
    }
    requests = [[file] for file in good] + [[good[0], file] for file in bad.values()]
    with ThreadPoolExecutor(len(requests)) as pool:
        calls = [pool.submit(infer, server, "vit_image", image=column(files)) for files in requests]
    for message, call in zip(bad, calls[len(good) :], strict=True):
        assert f"INVALID_ARG: image 1 {message}" in str(call.exception())
    classify = transformers.pipeline("image-classification", vit)
    for file, call in zip(good, calls, strict=False):
        best = classify(PIL.Image.open(io.BytesIO(file)))[0]
        assert call.result()["label"].item().decode() == best["label"]
        assert call.result()["probabilities"].max() == pytest.approx(best["score"], abs=1e-5)


def test_triton_names_classes_from_the_labels_file(server, classify):
    ids = tritonclient.http.InferInput("input_ids", [1, 3], "INT64")
    ids.set_data_from_numpy(np.array([[101, 6919, 102]]))  # "wonderful"
    wanted = tritonclient.http.InferRequestedOutput("logits", class_count=1)
    with tritonclient.http.InferenceServerClient(server.http_address) as client:
        named = client.infer("sst2", [ids], outputs=[wanted]).as_numpy("logits").item().decode()
    label = classify("wonderful")[0]["label"]
    assert named.endswith(f":{classify.model.config.label2id[label]}:{label}")


def test_unequal_requests_share_batches_and_bad_ones_fail_alone(server, minilm):
    random = np.random.default_rng(0)
    good = [{"input_ids": random.integers(1000, 9000, (1, 40 + 3 * index))} for index in range(24)]
    bad = {
        "input_ids holds 30522, outside the range 0 to 30521": {"input_ids": [[5, 30522]]},
        "input_ids holds -1,": {"input_ids": [[5, -1]]},
        "the input's length is 513, over this model's limit of 512": {"input_ids": [[5] * 513]},
        "input_ids is empty": {"input_ids": np.zeros((1, 0), np.int64)},
        "attention_mask has length 1, but": {"input_ids": [[5, 6]], "attention_mask": [[1]]},
        "token_type_ids holds 2,": {"input_ids": [[5]], "token_type_ids": [[2]]},
    }
    # The first request keeps the model busy for far longer than the others take to arrive.
    requests = [{"input_ids": np.full((8, 512), 5)}, *good[:12], *bad.values(), *good[12:]]
    calls = [Future() for _ in requests]
    executions = server.metric("nv_inference_exec_count", model="minilm")
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        for tensors, call in zip([as_tensors(each) for each in requests], calls, strict=True):
            client.async_infer(
                "minilm", tensors, lambda result, error, call=call: call.set_result(error or result)
            )
        _, *answers = (call.result(120) for call in calls)
    for message, error in zip(bad, answers[12:], strict=False):
        assert error.status() == "StatusCode.INVALID_ARGUMENT"
        assert error.message().startswith(f"INVALID_ARG: {message}")
    for request, result in zip(good, answers[:12] + answers[-12:], strict=True):
        expected = minilm(torch.from_numpy(request["input_ids"]))[0]
        assert_allclose(result.as_numpy("last_hidden_state"), expected, atol=1e-4)
    assert 0 < server.metric("nv_inference_exec_count", model="minilm") - executions < len(good)


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"\xff", "is not UTF-8"), (b"a" * 2**21, "has 2097152 bytes")],
    ids=["bytes", "size"],
)
def test_a_bad_text_is_named(server, classify, text, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARG: text 1 {message}"):
        infer(server, "sst2_text", text=column([b"fine", text]))
    label = classify("fine")[0]["label"].encode()
    assert infer(server, "sst2_text", ["label"], text=column(["fine"])) == {"label": [[label]]}


def test_gpt2_matches_at_any_length_and_decodes_a_left_padded_batch(server, gpt2):
    reference, tokenizer = load_reference(gpt2)
    for length in (1, 5, 33):
        ids = torch.arange(100, 100 + length)[None]
        logits = infer(server, "gpt2", ["logits"], input_ids=ids)["logits"]
        assert_allclose(logits, reference(ids).logits.detach(), atol=1e-3)

    prompts = tokenizer(["The", "Once upon a "]).input_ids
    assert [len(prompt) for prompt in prompts] == [3, 12]
    mask = np.array([[0] * 9 + [1] * 3, [1] * 12])
    inputs, decoded = {"input_ids": [[0] * 9 + prompts[0], prompts[1]]}, []
    for name in (f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")):
        inputs[name] = np.zeros((2, 4, 0, 16), np.float32)
    for _ in range(10):
        outputs = infer(server, "gpt2", attention_mask=mask, **inputs)
        decoded.append(outputs.pop("logits")[:, -1:].argmax(axis=-1))
        inputs = {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
        inputs["input_ids"], mask = decoded[-1], np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    for prompt, row in zip(prompts, np.hstack(decoded), strict=True):
        expected = reference.generate(
            torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=None
        )
        assert row.tolist() == expected[0, len(prompt) :].tolist()


def test_a_torchscript_model_takes_images_and_one_number_a_row(server):
    image, gain = torch.randint(256, (2, 3, 21, 40), dtype=torch.uint8), torch.tensor([0.5, 3])
    answer = infer(server, "vision", image=image, gain=gain[:, None])
    expected = seeded(sources.Vision).requires_grad_(False)(image, gain)
    assert_allclose(answer["features"], expected["features"], atol=1e-5)
    assert_allclose(answer["total"], expected["total"][:, None], atol=1e-5)


def test_a_model_that_cannot_batch_takes_any_number_of_rows(server):
    rows = np.arange(300, dtype=np.float32).reshape(100, 3)
    assert_allclose(infer(server, "centred", x=rows)["output"], rows - rows.mean(axis=0))


def test_weights_beside_the_graph_are_served(server, repository):
    assert (repository / "external/1/model.onnx.data").stat().st_size == 8000
    assert infer(server, "external", input=[[999]])["output"].tolist() == [[[1998, 1999]]]


def test_a_repository_from_the_first_release_still_answers(server):
    assert infer(server, "format_1", input=[[2, 0]])["output"].tolist() == [[[5, 6], [1, 2]]]
    with pytest.raises(InferenceServerException, match="outside the range 0 to 2"):
        infer(server, "format_1", input=[[3]])


def test_only_torchscript_loads_torch_and_the_cpu_is_quiet(server):
    with_torch = [
        " ".join(process.cmdline())
        for process in server.processes()
        if any("libtorch" in region.path for region in process.memory_maps())
    ]
    assert len(with_torch) == 1
    assert "/vision/" in with_torch[0]
    assert "onnxruntime" not in server.log

"""Reranking, prompts, images and token ids, through the client and the gateway, on real exports."""

import base64
import io

import numpy as np
import ollama
import openai
import PIL.Image
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.export.ensembles import image_file, write_bert, write_image_classifier
from tests.export.sources import seeded
from tests.server.gateway.support import openai_client
from tests.support.serving import serve
from upwell_client import Client, InvalidArgument
from upwell_export import export

QUERY = "Where do cats sleep?"
# More than the models' largest batch.
DOCUMENTS = ["On the sofa.", "", "Prices rose in May.", "猫 sleep in the sun. " * 3, "Dogs bark."]
LONG = "and so on " * 200
FILES = [image_file(40, 30), image_file(31, 50, "JPEG"), image_file(20, 20, mode="P")]


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 3)

    def forward(self, tokens):
        return self.table(tokens).mean(1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    classifier = transformers.AutoModelForSequenceClassification
    layers = [modules.Transformer(write_bert(folder / "bert")), modules.Pooling(32), modules.Normalize()]
    prompts = {"query": "Find: ", "document": "Text: "}
    SentenceTransformer(modules=layers, prompts=prompts).save(
        str(folder / "embedder"), create_model_card=False
    )
    return {
        "embedder": str(folder / "embedder"),
        "ranker": write_bert(folder / "ranker", classifier, num_labels=1),
        "animals": write_image_classifier(folder / "animals", transformers.ViTImageProcessorPil(size=16)),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, folders):
    options = {
        "repository": tmp_path_factory.mktemp("repository"),
        "method": "trace",
        "max_batch_size": 2,
    }
    for name, folder in folders.items():
        export(folder, name=name, **options)
    example = torch.arange(8).view(2, 4)
    export(seeded(Bag), name="bag", example_inputs=example, labels=["no", "a: maybe", "yes"], **options)
    with serve("--no-llm", "--model-repository", options["repository"], gateway=True) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    with Client(getattr(server, f"{request.param}_url")) as client:
        yield client


@pytest.fixture
def post(server, http):
    return lambda path, **body: http.post(server.gateway_url + path, json=body)


@pytest.fixture(scope="module")
def ranking(folders):
    """Each document's index and score, best first."""
    ranked = CrossEncoder(folders["ranker"]).rank(QUERY, DOCUMENTS)
    return [(each["corpus_id"], pytest.approx(float(each["score"]), abs=1e-5)) for each in ranked]


@pytest.fixture(scope="module")
def encode(folders):
    return SentenceTransformer(folders["embedder"]).encode


def test_the_gateway_lists_what_it_can_call(server):
    listed = [each.id for each in openai_client(server.gateway_url).models.list()]
    assert listed == ["animals_image", "bag", "embedder_text", "ranker_pair", "ranker_text"]


def test_the_client_ranks_as_cross_encoder_does(client, ranking):
    assert [(each.index, each.score) for each in client.rerank("ranker_pair", QUERY, DOCUMENTS)] == ranking
    assert [each.index for each in client.rerank("ranker_pair", QUERY, DOCUMENTS, top_n=1)] == [ranking[0][0]]
    with pytest.raises(InvalidArgument, match="not an exported reranker"):
        client.rerank("embedder_text", QUERY, DOCUMENTS)
    with pytest.raises(InvalidArgument, match=r"counting from input 4, .*UTF-8"):
        client.rerank("ranker_pair", QUERY, [*DOCUMENTS, b"\xff"])


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_cohere_and_jina(post, ranking, path):
    results = post(path, model="ranker", query=QUERY, documents=DOCUMENTS).json()["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == ranking
    assert ("document" in results[0]) == (path != "/v2/rerank")
    objects = [{"text": text, "id": 7} for text in DOCUMENTS]
    (best,) = post(path, query={"text": QUERY}, documents=objects, top_n=1, return_documents=True).json()[
        "results"
    ]
    assert best["document"] == objects[ranking[0][0]]


def test_tei(post, ranking):
    ranks = post("/rerank", query=QUERY, texts=DOCUMENTS, truncate=False, return_text=True).json()
    assert ranks == [{"index": index, "score": score, "text": DOCUMENTS[index]} for index, score in ranking]
    logits = [each["score"] for each in post("/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True).json()]
    assert torch.tensor(logits).sigmoid().tolist() == [score for _, score in ranking]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "exactly one of documents and texts"),
        ({"query": {"image": "a.png"}, "documents": ["a"]}, "query"),
        ({"documents": [{"title": "a"}]}, "documents[0] needs text in text"),
        ({"texts": ["a", LONG], "truncate": False}, "document 1 reaches the model's limit of 160 tokens"),
        ({"documents": [LONG], "max_tokens_per_doc": 50}, "max_tokens_per_doc cannot cut"),
        ({"texts": ["a"], "truncation_direction": "Left"}, "truncation_direction is not supported"),
        ({"texts": ["a"], "prompt_name": "other"}, "has no prompts"),
    ],
)
def test_a_ranking_that_cannot_be_given_as_asked_is_refused(post, body, cause):
    response = post("/rerank", **{"query": QUERY} | body)
    assert response.status_code == 400 and all(cause in response.json()[key] for key in ("message", "detail"))


def test_prompts_by_name(server, client, encode):
    sdk, texts = openai_client(server.gateway_url), DOCUMENTS[2:]
    for name in (None, "query"):
        assert_allclose(
            client.embed("embedder_text", texts, prompt_name=name).vectors, encode(texts, name), atol=1e-5
        )
    for extra, name in [({"prompt_name": "query"}, "query"), ({"input_type": "passage"}, "document")]:
        answer = sdk.embeddings.create(model="embedder", input=texts, extra_body=extra)
        assert_allclose([each.embedding for each in answer.data], encode(texts, name), atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="query, document"):
        sdk.embeddings.create(model="embedder", input="a", extra_body={"prompt_name": "other"})


def test_dimensions_keep_unit_length_and_token_ids_are_never_embedded(server, encode):
    sdk, expected = (
        openai_client(server.gateway_url),
        encode(QUERY, truncate_dim=8, normalize_embeddings=True),
    )
    (row,) = sdk.embeddings.create(model="embedder", input=QUERY, dimensions=8).data
    assert_allclose(row.embedding, expected, atol=1e-5)
    for ids in ([1, 2], [[1, 2], [3]]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            sdk.embeddings.create(model="embedder", input=ids)


def test_ollama(server, encode):
    olla, texts = ollama.Client(server.gateway_url, trust_env=False), [*DOCUMENTS, LONG]
    assert_allclose(olla.embed("embedder:latest", texts).embeddings, encode(texts), atol=1e-5)
    assert_allclose(olla.embeddings("embedder", QUERY).embedding, encode(QUERY), atol=1e-5)
    assert np.shape(olla.embed("embedder", QUERY, dimensions=4, truncate=False).embeddings) == (1, 4)
    assert olla.embed("embedder").embeddings == []
    for model, cause in [
        ("embedder", "text 5 reaches the model's limit"),
        ("ranker", "there is embedder_text"),
    ]:
        with pytest.raises(ollama.ResponseError, match=cause):
            olla.embed(model, texts, truncate=False)


def test_images_are_classified_as_the_pipeline_does(client, post, folders, tmp_path):
    pipeline = transformers.pipeline("image-classification", folders["animals"])
    expected = [
        [
            each | {"score": pytest.approx(each["score"], abs=1e-5)}
            for each in pipeline(PIL.Image.open(io.BytesIO(file)))
        ]
        for file in FILES
    ]
    urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in FILES]
    assert post("/predict", inputs=urls).json() == expected
    assert (
        post("/predict", inputs=urls[0].partition(",")[2], model="animals", top_k=1).json() == expected[0][:1]
    )
    (path := tmp_path / "a.png").write_bytes(FILES[0])
    results = client.classify("animals_image", [path, FILES[1], urls[2]])
    assert [[{"label": name, "score": p} for name, p in each.ranked()] for each in results] == expected
    assert list(results[0].probabilities) == ["cat", "crane", "dog", "crane (3)"]
    assert [client.classify("animals_image", each)[0].label for each in (str(path), FILES[0])] == [
        results[0].label
    ] * 2
    for given, cause in [(str(path), "reads no path"), ("http://127.0.0.1:9/a.png", "fetches none")]:
        assert cause in post("/predict", inputs=given, model="animals").json()["error"]


def test_a_model_of_the_users_own_takes_token_ids(client, post):
    rows = [[1, 2, 3], [4], [5, 6, 7], [8, 9, 9]]
    expected = [
        pytest.approx(
            dict(
                zip(
                    ["no", "a: maybe", "yes"],
                    seeded(Bag)(torch.tensor([row]))[0].softmax(0).tolist(),
                    strict=True,
                )
            ),
            abs=1e-5,
        )
        for row in rows
    ]
    assert [each.probabilities for each in client.classify("bag", rows)] == expected
    answers = [*post("/predict", inputs=rows).json(), post("/predict", inputs=rows[0], model="bag").json()]
    assert [{each["label"]: each["score"] for each in row} for row in answers] == [*expected, expected[0]]
    assert post("/predict", inputs=[20]).status_code == 400
    assert "no classifier of token ids" in post("/predict", inputs=[1], model="ranker").json()["error"]

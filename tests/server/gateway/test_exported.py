import asyncio

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.export.sources import write_encoder
from tests.server.batch.support import openai_row, run_job, upwell, write_rows
from tests.server.gateway.support import openai_client
from tests.support.checkpoints import byte_tokenizer
from tests.support.redis_server import redis_server
from tests.support.serving import serve
from upwell_client import Client, Tasks, Unreachable
from upwell_client.task_store import TaskStore
from upwell_export import export
from upwell_server.batch.submitter import Submitter
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.fleet.fleet import Fleet

LABELS = ["bad", "fair", "good"]
TEXTS = ["fine", "not 猫 at all", "so-so"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return folder, write_encoder(
        folder, transformers.AutoModelForSequenceClassification, id2label=dict(enumerate(LABELS))
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier):
    embedder, repository = tmp_path_factory.mktemp("embedder"), tmp_path_factory.mktemp("repository")
    write_encoder(embedder)
    export(embedder, name="vectors", repository=repository, task="embed", max_batch_size=2, method="trace")
    export(classifier[0], name="mood", repository=repository, method="trace")
    with serve("--no-llm", "--model-repository", repository, gateway=True) as server:
        yield server


def test_embeddings_in_both_encodings(server):
    with Client(server.grpc_url) as direct:
        expected = direct.embed("vectors_text", TEXTS).vectors
    client = openai_client(server.gateway_url)
    assert [model.id for model in client.models.list()] == ["mood_text", "vectors_text"]
    for options in (
        {"model": "vectors"},
        {"model": "vectors_text", "encoding_format": "float", "dimensions": 32},
    ):
        answer = client.embeddings.create(input=TEXTS, **options)
        np.testing.assert_allclose([row.embedding for row in answer.data], expected, atol=1e-5)
        # As in sentence-transformers, the tokenizer's chat template adds its 8 tokens to each text.
        assert answer.usage.prompt_tokens == len("".join(TEXTS).encode()) + 8 * len(TEXTS)
    for options in ({"input": "a", "dimensions": 33}, {"input": [[1, 2]]}, {"input": []}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="vectors", **options)
    with pytest.raises(openai.NotFoundError, match="there is vectors_text"):
        client.embeddings.create(model="mood", input="a")


def test_a_job_embeds_on_a_server_without_an_llm_and_through_its_worker(server, http, tmp_path):
    given = [openai_row("/v1/embeddings", model=name, input=TEXTS) for name in ("vectors", "mood")]
    source = write_rows(tmp_path / "in.jsonl", given)
    expected = http.post(f"{server.gateway_url}/v1/embeddings", json=given[0]["body"]).json()
    with redis_server() as redis, Tasks(redis.url) as tasks:
        for_any_llm = tasks.submit("Hi")
        with upwell("worker", "--url", server.http_url, "--redis", redis.url):
            for name, answerer in [("a", server.grpc_url), ("b", Submitter(TaskStore(redis.url), 600, 60))]:
                good, bad = run_job(source, answerer, tmp_path / name)
                assert good["response"]["body"] == expected and "has vectors_text" in bad["error"]["message"]
        assert tasks.get(for_any_llm).status == "queued"


def test_predict_ranks_the_labels_as_transformers_does(server, classifier, http):
    ranked = http.post(f"{server.gateway_url}/predict", json={"inputs": TEXTS}).json()
    for text, row in zip(TEXTS, ranked, strict=True):
        with torch.no_grad():
            scores = (
                classifier[1](torch.tensor([byte_tokenizer().encode(text)])).logits[0].softmax(0).tolist()
            )
        expected = sorted(zip(scores, LABELS, strict=True), reverse=True)
        assert row == [{"label": label, "score": pytest.approx(score, abs=1e-4)} for score, label in expected]
    one = http.post(f"{server.gateway_url}/predict", json={"inputs": TEXTS[0], "model": "mood"}).json()
    assert [each["label"] for each in one] == [each["label"] for each in ranked[0]]


def test_a_request_that_one_replica_fails_goes_to_the_other(server):
    asked = []

    async def embed(client, name):
        asked.append(client.url)
        if len(asked) == 1:
            raise Unreachable("the connection broke")
        return await client.embed(name, TEXTS)

    async def ask():
        fleet = Fleet(FleetConfig.of_urls([server.grpc_url, server.http_url]), None)
        try:
            return await fleet.ask_exported("vectors", "embed", embed)
        finally:
            await fleet.close()

    result, name = asyncio.run(ask())
    assert (name, result.vectors.shape, asked) == (
        "vectors_text",
        (3, 32),
        [server.grpc_url, server.http_url],
    )


def test_a_server_without_an_llm_is_ready_and_says_that_it_has_none(server, http):
    assert http.get(f"{server.gateway_url}/health/ready").status_code == 200
    response = http.post(f"{server.gateway_url}/generate", json={"inputs": "a"})
    assert (response.status_code, response.json()["error"]) == (404, "there is no LLM")

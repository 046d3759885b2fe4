import cohere
import litellm
import openai
import pytest
import tiktoken
from langchain_ollama import OllamaEmbeddings
from langchain_openai import OpenAIEmbeddings
from numpy.testing import assert_allclose

from tests.clients.script import DOCUMENTS, QUERY


@pytest.fixture
def best_two(server):
    ranked = sorted(enumerate(server.scores), key=lambda pair: -pair[1])
    return [(index, pytest.approx(score, abs=1e-5)) for index, score in ranked[:2]]


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(server, best_two, kind):
    client = kind(server.key, base_url=server.url)
    results = client.rerank(model="ranker", query=QUERY, documents=DOCUMENTS, top_n=2).results
    assert [(each.index, each.relevance_score) for each in results] == best_two
    with pytest.raises(cohere.NotFoundError) as raised:
        client.rerank(model="rerank-v3.5", query=QUERY, documents=DOCUMENTS)
    assert "there is ranker_pair" in raised.value.body["message"]


@pytest.mark.parametrize("provider", ["cohere", "jina_ai", "hosted_vllm", "huggingface"])
def test_litellm(server, best_two, provider, monkeypatch):
    # To price a call to TEI, it would look the model's name up on the hub.
    monkeypatch.setattr(litellm.utils, "_get_max_position_embeddings", lambda model_name: None)
    options = {"top_n": 2, "api_base": server.url, "api_key": server.key}
    results = litellm.rerank(model=f"{provider}/ranker", query=QUERY, documents=DOCUMENTS, **options).results
    assert [(each["index"], each["relevance_score"]) for each in results] == best_two


def test_langchain_is_told_the_setting_that_makes_it_send_text(server, monkeypatch):
    # It would download OpenAI's vocabulary. Any other gives ids too.
    ranks = {bytes([byte]): byte for byte in range(256)}
    vocabulary = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: vocabulary)
    options = {"base_url": f"{server.url}/v1", "api_key": server.key, "model": "embedder"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(DOCUMENTS)
    vectors = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_documents(DOCUMENTS)
    assert_allclose(vectors, server.vectors, atol=1e-5)


def test_langchain_through_ollama(server):
    key = {"headers": {"Authorization": f"Bearer {server.key}"}}
    embeddings = OllamaEmbeddings(base_url=server.url, model="embedder", client_kwargs=key)
    assert_allclose(embeddings.embed_documents(DOCUMENTS), server.vectors, atol=1e-5)

"""The retrieval example, on the server that its own first lines start."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.export.ensembles import BERLIN, MINILM, MS_MARCO, TEXTS
from tests.support.serving import serve
from upwell_client import Client

pytestmark = pytest.mark.timeout(600)

EXAMPLE = Path(__file__).parents[3] / "examples/retrieval.py"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lines = ast.get_docstring(ast.parse(EXAMPLE.read_text())).splitlines()
    (command,) = (line for line in lines if line.startswith("upwell serve"))
    with serve(
        *command.split()[2:], env={"HF_ASSETS_CACHE": str(tmp_path_factory.mktemp("cache"))}
    ) as running:
        yield running


def test_the_example_finds_the_passage_and_answers_from_it(server):
    command = [sys.executable, EXAMPLE, "When does the last ferry leave?", "--url", server.http_url]
    ranking, answer = subprocess.check_output(command, text=True).split("\n\n", 1)
    assert len(ranking.splitlines()) == 4
    assert "The last ferry" in ranking.splitlines()[0]
    assert "9:40" in answer


def test_the_published_models_equal_sentence_transformers(server):
    question, passage = BERLIN
    documents = [passage, *TEXTS]
    with Client(server.grpc_url) as client:
        vectors = client.embed("all-MiniLM-L6-v2_text", documents).vectors
        ranked = client.rerank("ms-marco-MiniLM-L6-v2_pair", question, documents)
    assert_allclose(vectors, SentenceTransformer(MINILM).encode(documents), atol=1e-5)
    expected = CrossEncoder(MS_MARCO).predict([(question, documents[each.index]) for each in ranked])
    assert_allclose([each.score for each in ranked], expected, atol=1e-4)
    assert (ranked[0].index, ranked[0].logit) == (0, pytest.approx(8.607, abs=1e-3))  # 0.9998, by sigmoid.

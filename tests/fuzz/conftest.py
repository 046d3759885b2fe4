import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from benchmarks.soak import start_server, wait_until_quiet
from tests.export import sources
from tests.export.ensembles import write_bert, write_image_classifier
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.redis_server import redis_server
from upwell_client import Client, Completion
from upwell_export import export

SEEDED = {"seed": 7, "max_tokens": 32, "ignore_eos": True, "logprobs": 1, "frequency_penalty": 0.5}


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The soak's server, with Redis and the other kinds of export."""
    folder = tmp_path_factory.mktemp("fuzz")
    repository = folder / "repository"
    sources.write_encoder(folder / "embedder", num_hidden_layers=1)
    export(folder / "embedder", name="vectors", repository=repository, task="embed", method="trace")
    ranker = write_bert(folder / "ranker", transformers.AutoModelForSequenceClassification, num_labels=1)
    export(ranker, name="ranker", repository=repository, method="trace")
    animals = write_image_classifier(folder / "animals", transformers.ViTImageProcessorPil(size=16))
    export(animals, name="animals", repository=repository, method="trace")
    causal = write_tiny_checkpoint(folder / "causal", num_hidden_layers=1, max_position_embeddings=64)
    export(causal, name="causal", repository=repository, method="trace")
    vision = sources.seeded(sources.Vision)
    export(vision, name="vision", repository=repository, format="torchscript", **sources.VISION_OPTIONS)
    with redis_server() as redis, start_server(folder, "--redis", redis.url) as running:
        yield running


@pytest.fixture(scope="package")
def good_answer(server):
    """Streams one seeded request. The first call, made here, is on an idle server."""
    with Client(server.grpc_url, timeout=120) as client:

        def ask():
            return Completion.join(client.stream("A good neighbour", **SEEDED))

        yield ask, ask()


@pytest.fixture(scope="module")
def no_block_leaks(server):
    yield
    assert wait_until_quiet(server) == {}


@pytest.fixture
def unharmed(server, good_answer, no_block_leaks):
    """A good stream runs again and again beside the test, and the server logs no fault."""
    (ask, quiet), over, logged = good_answer, threading.Event(), len(server.log)

    def repeat():
        answers = [ask()]
        while not over.wait(0.1):
            answers.append(ask())
        return answers

    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(repeat)
        yield
        over.set()
    assert [answer for answer in answers.result() if answer != quiet] == []
    assert "Traceback" not in server.log[logged:], server.log[logged:]

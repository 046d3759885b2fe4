import httpx
import pytest

from tests.server.gateway.support import ENDLESS_CONTEXT, SMALL, scripted_gateway
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import serve


@pytest.fixture(scope="session")
def small_server(tmp_path_factory):
    """A tiny model with room for one running request and one waiting, and a context that takes minutes."""
    model = write_tiny_checkpoint(tmp_path_factory.mktemp("small"), max_position_embeddings=ENDLESS_CONTEXT)
    flags = ["--served-model-name", SMALL, "--max-num-seqs", 1, "--max-queue-size", 1]
    with serve(model, *flags, models=["llm", "llm_info", "chat"], gateway=True) as server:
        yield server


@pytest.fixture(scope="module")
def scripted():
    with scripted_gateway() as running:
        yield running


@pytest.fixture
def script(scripted):
    return scripted[1]()


@pytest.fixture
def url(scripted, script):
    """Of a gateway that answers from `script`."""
    return scripted[0]


@pytest.fixture(scope="session")
def http():
    with httpx.Client(timeout=120, trust_env=False) as client:
        yield client

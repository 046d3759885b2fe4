import httpx
import pytest

from tests.server.fleet.support import SPARE_EOS
from tests.server.gateway.support import ENDLESS_CONTEXT
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import serve


@pytest.fixture(scope="session")
def spare_server(tmp_path_factory):
    """The one that tests make faulty, and mend. Its weights, context and EOS differ from `tiny_server`'s."""
    folder = tmp_path_factory.mktemp("spare")
    config = {"eos_token_id": list(SPARE_EOS), "max_position_embeddings": ENDLESS_CONTEXT}
    model = write_tiny_checkpoint(folder, seed=1, **config)
    with serve(model, models=["llm", "llm_info", "chat"]) as server:
        yield server


@pytest.fixture(scope="session")
def http():
    with httpx.Client(timeout=120, trust_env=False) as client:
        yield client

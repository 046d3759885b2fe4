from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.serving import serve

EXAMPLE = Path(__file__).parents[2] / "examples" / "ensemble"


class Reference:
    def __init__(self, folder):
        self.network, self.tokenizer = load_reference(folder)

    def ids(self, prompt):
        return self.tokenizer.encode(prompt)

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def generate(self, prompt, count, **options):
        ids = torch.tensor([self.ids(prompt)])
        return self.network.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
        )

    def greedy(self, prompt, count):
        return self.generate(prompt, count)[0, len(self.ids(prompt)) :].tolist()

    def logprobs(self, ids):
        """Of each id but the first."""
        with torch.no_grad():
            table = self.network(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [table[position, id].item() for position, id in enumerate(ids[1:])]


@pytest.fixture(scope="session")
def reference(tiny_llama):
    return Reference(tiny_llama)


@pytest.fixture(scope="session")
def own_server(tmp_path_factory):
    """A server that tests may unload and break. Its context is too long for a request to finish by itself."""
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=2**19)
    flags = [
        "--max-num-seqs=4",
        "--max-queue-size=2",
        f"--num-kv-blocks={2**15}",
        f"--model-repository={EXAMPLE}",
    ]
    with serve(folder, *flags, models=["llm"]) as server:
        yield server

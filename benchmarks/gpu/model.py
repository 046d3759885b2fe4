"""A Llama with random weights, the same in the engine and in transformers. They never touch a disk."""

import itertools
import json
import string
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from benchmarks.gpu.card import Card
from benchmarks.gpu.sizes import Sizes
from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.checkpoint import Checkpoint
from upwell_engine.checkpoints.source import Source
from upwell_engine.engine import Engine
from upwell_engine.loading import load_engine
from upwell_engine.models.config import read_architecture
from upwell_engine.settings import EngineSettings

ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
# Flat attention would give much the same whichever keys it read, and sharper would magnify rounding.
GAINS = {"q_proj": 1.25, "k_proj": 1.25, "lm_head": 2.0}


def random_tensor(card: Card, name: str, shape: tuple[int, ...]) -> Tensor:
    """Its name is its seed. It is made on the GPU, which is a hundred times faster at that."""
    device, module = card.gpu.device, name.split(".")[-2]
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=device, dtype=card.dtype)
    if len(shape) == 1:
        return 1 + noise / 8
    return noise if module == "embed_tokens" else noise.mul_(GAINS.get(module, 1) * shape[1] ** -0.5)


class RandomCheckpoint(Checkpoint):
    def __init__(self, folder: Path, card: Card) -> None:
        super().__init__(folder, "")
        self._card = card

    def dtype_name(self, name: str) -> str:
        return str(self._card.dtype).removeprefix("torch.")

    def read(self, name: str, *shape: int) -> Tensor:
        return random_tensor(self._card, name, shape)


def config(sizes: Sizes) -> Any:
    return transformers.LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        vocab_size=sizes.vocabulary,
        max_position_embeddings=sizes.context,
        rope_parameters=ROPE | {"original_max_position_embeddings": sizes.context // 16},
        rms_norm_eps=1e-5,
        eos_token_id=0,
    )


def tokenizer(size: int) -> Any:
    """Bytes, then runs of letters, so that text and masks cost what a vocabulary of this size does."""
    runs = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2))
    words = map("".join, itertools.chain.from_iterable(runs))
    pieces = itertools.chain(["<|end|>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    backend = Tokenizer(models.BPE(dict(zip(pieces, range(size), strict=False)), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def open_source(card: Card) -> Source:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config(card.sizes).to_dict()))
        words = ChatTokenizer(folder, None, tokenizer(card.sizes.vocabulary))
        return Source(read_architecture(folder), RandomCheckpoint(folder, card), words)


def start_engine(card: Card, source: Source, quantization: str | None = None) -> Engine:
    # There are no files in which to look for a vision tower.
    options = card.sizes.settings | {"quantization": quantization, "language_model_only": True}
    settings = EngineSettings(model="random", device="cuda", **options)
    engine = load_engine(settings, source)
    if engine.info.fallbacks or engine.info.warnings:
        raise RuntimeError(f"the engine did not start cleanly: {'; '.join(engine.info.warnings)}")
    return engine


def load_transformers(card: Card, dtype: torch.dtype) -> Any:
    with card.gpu.device:
        network = transformers.AutoModelForCausalLM.from_config(config(card.sizes), dtype=dtype)
    for name, parameter in network.requires_grad_(False).named_parameters():
        parameter.copy_(random_tensor(card, name.removeprefix("model."), parameter.shape))
    return network.eval()

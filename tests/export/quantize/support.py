import json
import random

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, write_tiny_checkpoint
from upwell_engine.settings import EngineSettings
from upwell_export.compression.evaluation import evaluate, evaluation_text

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]
SENTENCE = "the tide brings cold water up from deep sea and fish follow it."


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


def merging_tokenizer(splitter=None):
    """Byte-level BPE with a few merges, without which GGUF has no tokenizer."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=272, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(200)], trainer)
    pad, bos, eos = SPECIAL_TOKENS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )


def tiny(folder, family="llama", **config):
    context = {"n_positions" if family == "gpt2" else "max_position_embeddings": 128}
    return write_tiny_checkpoint(folder, family, **({"tokenizer": merging_tokenizer()} | context | config))


def divergences(source, results, text):
    """Each result's KL divergence from `source`, on the engine."""
    variants = [EngineSettings(model=str(each)) for each in (source, *results)]
    chunks = evaluation_text(variants, text, 8, 64)
    return [quality.divergence.kl for quality in evaluate(variants, chunks)[1:]]


def sentencepiece_tokenizer():
    """As Llama 2 has: BOS, a leading space, and bytes for unknown characters."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([prose(200)], trainers.BpeTrainer(vocab_size=48, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    return transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[tuple(pair) for pair in learnt["merges"]],
        add_bos_token=True,
    )

import random

from tests.support.checkpoints import SHAPES, write_tiny_checkpoint
from upwell_engine.settings import EngineSettings
from upwell_export.compression.evaluation import evaluate, evaluation_text

FAMILIES = list(SHAPES)
SENTENCE = "we cut the old pear tree back and it grew"


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


def tiny(folder, family="llama", **config):
    context = "n_positions" if family == "gpt2" else "max_position_embeddings"
    return write_tiny_checkpoint(folder, family, **{context: 64} | config)


def divergences(source, results, text):
    variants = [EngineSettings(model=str(each)) for each in (source, *results)]
    return [each.divergence.kl for each in evaluate(variants, evaluation_text(variants, text, 8))[1:]]

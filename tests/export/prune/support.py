import random

from tests.support.checkpoints import write_tiny_checkpoint
from upwell_export.compression.layers import COMPRESSIBLE

FAMILIES = list(COMPRESSIBLE)
SENTENCE = "we cut the old pear tree back and it grew"


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


def tiny(folder, family="llama", **config):
    context = "n_positions" if family == "gpt2" else "max_position_embeddings"
    return write_tiny_checkpoint(folder, family, **{context: 64} | config)

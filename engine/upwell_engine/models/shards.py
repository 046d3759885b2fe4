"""Which part of a model each rank holds: a run of the heads, of the MLP's width and of the vocabulary."""

from dataclasses import replace

from upwell_engine.errors import LoadError
from upwell_engine.models.architecture import Architecture

# Tensor cores are much slower on a width that is not a multiple of this.
VOCABULARY_MULTIPLE = 16


def split_model(model: Architecture, ranks: int) -> Architecture:
    """The shape of one rank's part. With fewer KV heads than ranks, neighbours hold copies of the same."""
    if ranks == 1:
        return model
    valid = [size for size in range(1, model.heads + 1) if _splits(model, size)]
    if ranks not in valid:
        raise LoadError(
            f"tensor_parallel_size {ranks} cannot split {model.heads} heads, {model.kv_heads} KV heads "
            f"and an MLP of {model.mlp_size}; the valid sizes are {', '.join(map(str, valid))}"
        )
    return replace(
        model,
        heads=model.heads // ranks,
        kv_heads=max(1, model.kv_heads // ranks),
        mlp_size=model.mlp_size // ranks,
        vocab_size=-(-model.vocab_size // (ranks * VOCABULARY_MULTIPLE)) * VOCABULARY_MULTIPLE,
    )


def _splits(model: Architecture, ranks: int) -> bool:
    kv_heads_fit = model.kv_heads % ranks == 0 or ranks % model.kv_heads == 0
    return kv_heads_fit and model.heads % ranks == 0 and model.mlp_size % ranks == 0

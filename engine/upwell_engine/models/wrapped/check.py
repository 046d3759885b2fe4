"""The short run that start-up compares with plain transformers, to find a path that gets a model right."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.interface import Batch, Kernels
from upwell_engine.models.wrapped.config import WrappedArchitecture, one_line
from upwell_engine.models.wrapped.network import Network, Unsuited
from upwell_engine.models.wrapped.own_cache import Feeding, OwnCache
from upwell_engine.models.wrapped.paged import Paged
from upwell_engine.models.wrapped.weights import InPlaceKernels, Weights

Path = Paged | OwnCache
PAGE_SIZE = 16
# Where each of two sequences has got to after each step: prompts, chunks on top of a cache, then decoding.
ENDS = ((6, 1), (11, 9), (12, 10))
# Of the error in a row's logits, as a share of their spread. Rounding in float32 stays far below it.
TOLERANCE = 2e-3
FLOAT16_TOLERANCE = 1e-2


def choose_path(model: WrappedArchitecture, network: Network, weights: Weights) -> tuple[Path, str]:
    """The best that agrees with plain transformers, and why it is not on pages if it is not."""
    try:
        expected = torch.cat([network(ids, None, torch.arange(len(ids)))[0] for ids in _texts(network)])
    except Exception as error:  # A model's own code may raise anything.
        raise LoadError(f"transformers cannot run {model.name} on text alone: {one_line(error)}") from None
    weights.use_our_experts()
    paged = None
    try:
        if not model.may_use_pages:
            raise Unsuited("--model-impl says so")
        paged = Paged(network)
        paged.start()
        _compare(short_run(paged, network, InPlaceKernels()), expected)
        rounded = short_run(paged, network, InPlaceKernels(cache_dtype=torch.float16))
        paged.bears_float16 = _agree(rounded, expected, FLOAT16_TOLERANCE)
        return paged, ""
    except Exception as error:
        why_not_paged = str(error) if isinstance(error, Unsuited) else "its attention cannot be replaced"
        if paged:
            paged.stop()
    for path in _own_caches(network):
        try:
            _compare(short_run(path, network, InPlaceKernels()), expected)
            return path, why_not_paged
        except Unsuited:
            reason = "a token's logits change with the tokens after it, or from run to run, or are not finite"
        except Exception as error:
            reason = one_line(error)
    raise LoadError(f"{model.name} cannot be served as a causal language model: {reason}")


def _own_caches(network: Network) -> Iterator[OwnCache]:
    for feeding in (Feeding.CHUNKS, Feeding.TOKENS):
        yield from (OwnCache(network, feeding, gives_positions) for gives_positions in (True, False))
    yield OwnCache(network, Feeding.NOTHING, False)


def _texts(network: Network) -> list[Tensor]:
    # The ends of a vocabulary hold padding and placeholders, which models treat specially.
    low, high, generator = network.vocab_size // 8, network.vocab_size // 2, torch.Generator().manual_seed(0)
    return [torch.randint(low, high, (length,), generator=generator) for length in ENDS[-1]]


def short_run(path: Path, network: Network, kernels: Kernels) -> Tensor:
    """Every position's logits, of the first sequence and then of the second. On the host."""
    specs = path.cache_specs if isinstance(path, Paged) else []
    cache = [kernels.new_cache((1, 2, *spec.page_shape(PAGE_SIZE)))[0] for spec in specs]
    texts, pieces = _texts(network), []
    for starts, ends in zip(((0, 0), *ENDS), ENDS, strict=False):
        places = [(owner, at) for owner in range(2) for at in range(starts[owner], ends[owner])]
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        fields = {
            "ids": [int(texts[owner][at]) for owner, at in places],
            "positions": [at for _, at in places],
            "slots": [owner * PAGE_SIZE + at for owner, at in places],
            "query_offsets": [0, *accumulate(counts)],
            "context_lengths": ends,
            "page_table": [[0], [1]],
            "logit_rows": range(len(places)),
            "state_reads": [owner if starts[owner] else -1 for owner in range(2)],
            "state_writes": [owner if at == ends[owner] - 1 else -1 for owner, at in places],
        }
        batch = Batch(**{name: torch.tensor(values, dtype=torch.int32) for name, values in fields.items()})
        pieces.append(path.forward(batch, cache, kernels).split(counts))
    return torch.cat([piece for sequence in zip(*pieces, strict=True) for piece in sequence])


def _compare(logits: Tensor, expected: Tensor) -> None:
    if not _agree(logits, expected, TOLERANCE):
        raise Unsuited("on pages it differs from plain transformers")


def _agree(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    # A model may rule some tokens out.
    possible = (expected > torch.finfo(torch.float16).min).any(0)
    ours, theirs = logits[:, possible], expected[:, possible]
    # A standard deviation, but from medians: tokens never trained may lie a thousand below the rest.
    spread = 1.48 * (theirs - theirs.median(1, keepdim=True).values).abs().median(1).values
    return bool(((ours - theirs).std(1) <= tolerance * spread).all())

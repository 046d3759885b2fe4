"""Whole forward passes: recorded and replayed, and invariant to the bit."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.engine.kernels.batches import Paging, random_steps, same_bits
from tests.support.checkpoints import SHAPES, write_tiny_checkpoint
from tests.support.models import loaded
from upwell_engine.kernels.interface import BatchLimits
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.loading import Source

# Most steps below are larger, so they also make the forward pass record itself again.
LIMITS = BatchLimits(tokens=16, sequences=4, pages_per_sequence=32)


@pytest.fixture(scope="module", params=SHAPES)
def source(request, tmp_path_factory):
    return Source.open(write_tiny_checkpoint(tmp_path_factory.mktemp(request.param), request.param))


def forward_on(kernels, source, paging, dtype=torch.float32):
    model = loaded(source, kernels=kernels, dtype=dtype)
    shapes = [(paging.pages, *spec.page_shape(paging.page_size)) for spec in model.cache_specs]
    return partial(model.forward, cache=[kernels.new_cache(shape).fill_(torch.nan) for shape in shapes])


def test_it_matches_the_reference(cpu, source):
    paging, ids = Paging([150, 20], 16), torch.randint(259, (2, 150)).tolist()
    batch = paging.batch([(0, 0, 150), (1, 0, 20)], ids, logit_rows=[3, 149, 169])
    kernels = cpu(torch.float32)
    actual = kernels.accelerate(forward_on(kernels, source, paging), LIMITS)(batch)
    assert_close(actual, forward_on(ReferenceKernels(), source, paging)(batch), atol=5e-5, rtol=0)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_replayed_steps_give_the_bits_of_one_plain_call(cpu, source, quantization):
    rng = random.Random(f"{source.model.name} {quantization}")
    lengths = [rng.randint(130, 300), rng.randint(1, 130), rng.randint(1, 30)]
    paging, ids = Paging(lengths, 16), [[rng.randrange(259) for _ in range(length)] for length in lengths]
    kernels = cpu(quantization=quantization)
    plain = forward_on(kernels, source, paging, torch.bfloat16)
    alone = [plain(paging.batch([(index, 0, length)], ids)) for index, length in enumerate(lengths)]
    replay = kernels.accelerate(forward_on(kernels, source, paging, torch.bfloat16), LIMITS)
    for chunks in random_steps(lengths, rng):
        torch.set_num_threads(rng.randint(1, 4))
        expected = torch.cat([alone[index][start:end] for index, start, end in chunks])
        rows = sorted(rng.sample(range(len(expected)), rng.choice([0, 1, len(expected)])))
        logits = replay(paging.batch(chunks, ids, rows))
        assert logits.isfinite().all()
        assert same_bits(logits, expected[rows])
        logits.fill_(torch.nan)


def test_a_refused_step_harms_no_later_one(cpu, tiny_llama):
    kernels, paging = cpu(), Paging([2], 16)
    replay = kernels.accelerate(forward_on(kernels, Source.open(tiny_llama), paging), LIMITS)
    good = paging.batch([(0, 0, 2)], [[5, 6]])
    expected = replay(good).clone()
    with pytest.raises(ValueError, match="an id is outside"):
        replay(paging.batch([(0, 0, 2)], [[5, 259]]))
    with pytest.raises(ValueError, match="a row is outside"):
        replay(paging.batch([(0, 0, 2)], [[5, 6]], logit_rows=[2]))
    assert same_bits(replay(good), expected)


def test_a_forward_pass_that_goes_around_the_kernels_is_refused(cpu):
    kernels = cpu()
    table = kernels.pack_head(torch.randn(8, 8))
    with pytest.raises(ValueError, match="only through the kernels"):
        kernels.accelerate(lambda batch: kernels.linear(kernels.embed(batch.ids, table)[:], table), LIMITS)
    assert kernels.linear(torch.ones(1, 8), table).isfinite().all()

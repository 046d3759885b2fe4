"""Paged attention against the reference, in pools whose unwritten slots hold NaN."""

import dataclasses
import random

import pytest
import torch
from torch.testing import assert_close

from tests.engine.kernels.batches import Paging, int32, random_steps, same_bits
from tests.engine.kernels.foreign_builds import foreign_library
from upwell_engine.kernels.cpu import CpuKernels
from upwell_engine.kernels.interface import Attention, Norm
from upwell_engine.kernels.reference import ReferenceKernels


@dataclasses.dataclass(frozen=True)
class Layer:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    page_size: int = 16
    window: int | None = None
    rope: bool = True
    norms: bool = False
    dtype: torch.dtype = torch.float32
    unturned: int = 0
    softcap: float | None = None
    sinks: bool = False
    value_norm: bool = False

    def random_qkv(self, lengths):
        return [torch.randn(length, (self.heads + 2 * self.kv_heads) * self.head_dim) for length in lengths]

    def attention(self, kernels, paging):
        width, generator = self.head_dim, torch.Generator().manual_seed(0)
        angles = torch.rand(700, (width - self.unturned) // 2, generator=generator) * 7
        rope = torch.cat([angles.cos(), angles.sin()], dim=1) if self.rope else None
        norms = [
            Norm(torch.randn(width, generator=generator), None, 1e-6) if self.norms else None for _ in "qk"
        ]
        shape = (paging.pages, 2, self.kv_heads, self.page_size, width)
        cache = torch.full(shape, torch.nan, dtype=kernels.cache_dtype)
        return dataclasses.replace(
            Attention(self.heads, self.kv_heads, width, width**-0.5, self.window, rope, *norms, cache),
            value_norm=Norm(torch.rand(width, generator=generator), None, 1e-6) if self.value_norm else None,
            softcap=self.softcap,
            sinks=3 * torch.randn(self.heads, generator=generator) if self.sinks else None,
        )

    def run(self, kernels, qkv, steps=None, seed=0):
        """The output of every token of every sequence."""
        paging = Paging(list(map(len, qkv)), self.page_size, seed)
        attention, outputs = self.attention(kernels, paging), [[] for _ in qkv]
        for chunks in steps or [[(index, 0, len(rows)) for index, rows in enumerate(qkv)]]:
            batch, x = (
                paging.batch(chunks),
                torch.cat([qkv[index][start:end] for index, start, end in chunks]),
            )
            y = kernels.attend(kernels.rope_and_store(x, attention, batch), attention, batch)
            for (index, _, _), rows in zip(chunks, y.split(batch.query_offsets.diff().tolist()), strict=True):
                outputs[index].append(rows)
        return torch.cat([rows for parts in outputs for rows in parts])


LAYERS = [
    Layer(),
    Layer(dtype=torch.float16),
    Layer(dtype=torch.bfloat16, page_size=32),
    Layer(heads=2, kv_heads=2, rope=False, page_size=128),
    Layer(heads=7, kv_heads=1, head_dim=80, page_size=64),
    Layer(heads=71, kv_heads=1, head_dim=2),
    Layer(heads=4, head_dim=128, norms=True),
    Layer(heads=2, kv_heads=1, head_dim=256),
    Layer(heads=4, head_dim=100, norms=True, dtype=torch.float16),
    Layer(window=1, head_dim=16),
    Layer(window=24, head_dim=96),
    Layer(heads=1, kv_heads=1, window=130, head_dim=22, dtype=torch.float16),
    Layer(head_dim=32, unturned=8, softcap=1.5),
    Layer(heads=14, head_dim=16, window=130, sinks=True),
    Layer(heads=2, kv_heads=1, head_dim=512, unturned=384, norms=True, value_norm=True, sinks=True),
]
# A last-bit difference before a key is stored can move it by one step of the cache's type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.mark.parametrize("layer", LAYERS)
def test_it_matches_the_reference(cpu, layer):
    qkv = layer.random_qkv([270, 1, 37])
    expected = layer.run(ReferenceKernels(cache_dtype=layer.dtype), qkv)
    assert_close(layer.run(cpu(layer.dtype), qkv), expected, atol=TOLERANCE[layer.dtype], rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [*LAYERS, Layer(head_dim=112)])
def test_amx_attends_in_bfloat16_and_invariantly(builds, layer):
    kernels = CpuKernels(library=foreign_library(builds, "amx"))
    qkv = layer.random_qkv([270, 37])
    whole, expected = layer.run(kernels, qkv), layer.run(ReferenceKernels(cache_dtype=torch.bfloat16), qkv)
    assert ((whole - expected).norm(dim=1) <= 2**-6 * expected.norm(dim=1)).all()
    torch.set_num_threads(3)
    assert same_bits(layer.run(kernels, qkv, random_steps([270, 37], random.Random(0)), 1), whole)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_chunking_company_or_thread_count_changes_a_bit(cpu, layer):
    rng = random.Random(repr(layer))
    lengths = [rng.randint(260, 400), rng.randint(1, 260), rng.randint(1, 40)]
    qkv = layer.random_qkv(lengths)
    whole = layer.run(cpu(layer.dtype), qkv)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert same_bits(layer.run(cpu(layer.dtype), qkv, random_steps(lengths, rng), threads), whole)


@pytest.mark.parametrize("window", [None, 130])
def test_decoding_equals_prefill_at_every_context_length(cpu, window):
    layer = Layer(heads=3, kv_heads=1, head_dim=16, window=window)
    qkv = layer.random_qkv([280])
    whole = layer.run(cpu(layer.dtype), qkv)
    torch.set_num_threads(2)
    assert same_bits(layer.run(cpu(layer.dtype), qkv, [[(0, at, at + 1)] for at in range(280)]), whole)


def test_pages_before_the_window_are_not_read(cpu):
    layer, kernels, paging = Layer(window=20), cpu(torch.float32), Paging([100], 16)
    attention, (qkv,), whole = (
        layer.attention(kernels, paging),
        layer.random_qkv([100]),
        paging.batch([(0, 0, 100)]),
    )
    query = kernels.rope_and_store(qkv, attention, whole)
    expected = kernels.attend(query, attention, whole)[83:]
    attention.cache[paging.tables[0][:4]] = torch.nan
    assert same_bits(kernels.attend(query[83:], attention, paging.batch([(0, 83, 100)])), expected)


def test_a_sequence_reads_pages_that_another_writes_in_the_same_step(cpu):
    layer, kernels, paging = Layer(), cpu(torch.float32), Paging([40, 40], 16)
    paging.tables[1][:2] = paging.tables[0][:2]
    attention, (qkv,) = layer.attention(kernels, paging), layer.random_qkv([40])
    batch = paging.batch([(1, 32, 40), (0, 0, 40)])
    torch.set_num_threads(2)
    y = kernels.attend(kernels.rope_and_store(torch.cat([qkv[32:], qkv]), attention, batch), attention, batch)
    assert y.isfinite().all()
    assert same_bits(y[:8], y[-8:])


def test_a_layer_that_stores_nothing_reads_anothers_pages(cpu):
    layer, kernels, paging = Layer(norms=True), cpu(torch.float32), Paging([40], 16)
    owner, (qkv,), batch = (
        layer.attention(kernels, paging),
        layer.random_qkv([40]),
        paging.batch([(0, 0, 40)]),
    )
    expected = kernels.attend(kernels.rope_and_store(qkv, owner, batch), owner, batch)
    guest = dataclasses.replace(owner, stores=False, key_norm=None)
    query = kernels.rope_and_store(qkv[:, : 6 * 64], guest, batch)
    assert same_bits(kernels.attend(query, guest, batch), expected)


def test_padding_is_not_stored(cpu):
    layer, kernels, paging = Layer(), cpu(torch.float32), Paging([2], 16)
    attention = layer.attention(kernels, paging)
    batch = dataclasses.replace(paging.batch([(0, 0, 2)]), slots=int32([-1, -1]))
    kernels.rope_and_store(*layer.random_qkv([2]), attention, batch)
    assert attention.cache.isnan().all()


def test_keys_and_values_beyond_float16_saturate(cpu):
    layer = Layer(rope=False, dtype=torch.float16)
    qkv = [rows * 1e5 for rows in layer.random_qkv([20])]
    expected = layer.run(ReferenceKernels(cache_dtype=layer.dtype), qkv)
    assert expected.abs().max() == 65504
    assert_close(layer.run(cpu(layer.dtype), qkv), expected)


@pytest.mark.parametrize(
    ("field", "values", "reason"),
    [
        ("slots", [16, 32], "a slot is outside"),
        ("slots", [16], "1 slots, not 2"),
        ("positions", [0, 700], "a position is outside"),
        ("positions", [-1, 0], "a position is outside"),
        ("page_table", [[2]], "a page is outside"),
        ("context_lengths", [17], "does not fit"),
        ("context_lengths", [1], "does not fit"),
        ("query_offsets", [0, 3], "do not cover"),
    ],
)
def test_a_batch_that_points_outside_is_refused(cpu, field, values, reason):
    layer, kernels, paging = Layer(), cpu(torch.float32), Paging([2], 16)
    attention = layer.attention(kernels, paging)
    batch = dataclasses.replace(paging.batch([(0, 0, 2)]), **{field: int32(values)})
    with pytest.raises(ValueError, match=reason):
        kernels.attend(kernels.rope_and_store(*layer.random_qkv([2]), attention, batch), attention, batch)

"""Each Triton-language kernel against the reference."""

import mmap
from dataclasses import replace

import pytest
import torch

from tests.support.quantized import FORMS, random_quantized
from upwell_engine.kernels import reference
from upwell_engine.kernels.gpu import sampling
from upwell_engine.kernels.gpu.graphs import StaticBatch
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.self_check import row_error
from upwell_engine.kernels.gpu.tiles import tiles_for
from upwell_engine.kernels.quantization import quantize
from upwell_engine.kernels.reference import ReferenceKernels

FP8 = torch.float8_e4m3fn
TOLERANCE = {torch.float16: 0.003, torch.bfloat16: 0.02}
DECODE = [(0, 1), (63, 64), (64, 65), (140, 141)]
MIXED = [(0, 5), (77, 78), (15, 17), (60, 67)]
ON_A_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")


@pytest.fixture
def samples(gpu, dtype):
    return Samples(gpu.device, dtype)


def pair(gpu, dtype, cache_dtype=None, quantization=None, **options):
    fast = GpuKernels(gpu, dtype, cache_dtype, quantization, **options)
    return fast, ReferenceKernels(gpu.device, dtype, cache_dtype, quantization)


def assert_near(got, expected, tolerance=None):
    assert got.shape == expected.shape
    assert row_error(got, expected) < (tolerance or TOLERANCE[expected.dtype])


def check_attention(
    gpu, dtype, spans, group=4, head_dim=64, cache_dtype=None, page_size=16, sharpness=1, **options
):
    samples, (fast, plain) = Samples(gpu.device, dtype), pair(gpu, dtype, cache_dtype)
    batch = samples.batch(spans, page_size)
    layer = samples.attention(batch, 2 * group, 2, head_dim, fast.cache_dtype, page_size=page_size, **options)
    query = sharpness * samples.normal(len(batch.ids), 2 * group * head_dim)
    assert_near(fast.attend(query, layer, batch), plain.attend(query, layer, batch))


@pytest.mark.parametrize(("context", "chunk"), [(300, 5), pytest.param(32768, 40, marks=ON_A_CARD)])
def test_attention_on_long_contexts_beside_a_short_one(gpu, dtype, context, chunk):
    """Values average zero, so one lost split in 32 shows. Sharp queries give the splits unequal weights."""
    if gpu.device.type == "cpu":
        gpu.multiprocessors = 8
    spans = [(context - 1, context), (context - chunk, context), (199, 200)]
    check_attention(gpu, dtype, spans, head_dim=128, sharpness=2)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("group", [1, 3, 4, 7, 8])
def test_attention_on_ragged_sequences_in_scattered_pages(gpu, dtype, group, head_dim):
    # The last is more than one tall tile.
    check_attention(gpu, dtype, [*MIXED[:3], (60, 63 + 64 // group)], group, head_dim)


@pytest.mark.parametrize("window", [None, 1, 20, 70])
@pytest.mark.parametrize("multiprocessors", [1, 6])
def test_attention_with_a_window_whole_and_split(gpu, dtype, window, multiprocessors):
    gpu.multiprocessors = multiprocessors
    check_attention(gpu, dtype, [(0, 1), (64, 65), (258, 260)], group=1, window=window)


@pytest.mark.parametrize("multiprocessors", [1, 6])
def test_attention_with_sinks_and_a_softcap_whole_and_split(gpu, dtype, multiprocessors):
    gpu.multiprocessors = multiprocessors
    check_attention(gpu, dtype, [(0, 2), (258, 260)], group=3, has_softcap=True, has_sinks=True)


def test_a_padded_batch_splits_sequences_of_both_tiles(gpu, dtype, samples):
    gpu.multiprocessors = 3
    fast, plain = pair(gpu, dtype)
    fast.tiles = tiles_for(Gpu(gpu.device, 80, 3))
    batch, static = (
        samples.batch([(9, 10), (270, 287), (130, 132), (70, 71)]),
        StaticBatch(24, 18, gpu.device),
    )
    static.fill(batch, 24)
    layer, query = samples.attention(batch, 4, 1, 16, dtype), samples.normal(24, 4 * 16)
    with fast.one_step():
        got = fast.attend(query, layer, static.view(24))
        decode, prefill = (plan[1].tolist() for plan in fast._plans.values())
    assert [decode[0], prefill[1], decode[2], decode[3]] == [1, 2, 3, 2]
    assert_near(got[:21], plain.attend(query[:21], layer, batch))
    assert got[21:].eq(0).all()


@pytest.mark.parametrize(
    "case",
    [
        {"cache_dtype": FP8},
        {"page_size": 32},
        {"page_size": 128},
        {"head_dim": 80},
        {"head_dim": 256},
        {"head_dim": 512},
        {"head_dim": 8, "group": 20},
    ],
    ids=str,
)
def test_attention_in_other_shapes(gpu, dtype, case):
    check_attention(gpu, dtype, DECODE, **case)


def test_the_tiles_of_a_t4(gpu):
    gpu.capability = 75
    check_attention(gpu, torch.float16, [(30, 31), (3, 40)], group=8, window=20)
    check_attention(gpu, torch.float16, [(40, 41)], group=3, cache_dtype=FP8)
    for rows in (3, 33):
        check_linear(gpu, torch.float16, "int4", rows)


def test_hopper_reads_fp8_as_a_type_of_its_own(gpu, dtype):
    if gpu.device.type == "cpu":
        gpu.capability = 90
    check_attention(gpu, dtype, [(20, 21)], cache_dtype=FP8)


def test_attention_finds_its_sequence_among_hundreds(gpu, dtype, samples):
    fast, plain = pair(gpu, dtype)
    batch = samples.batch([(3, 4), (8, 10)])
    layer = samples.attention(batch, 1, 1, 64, dtype)
    query, empty = samples.normal(3, 64), 256
    crowded = replace(
        batch,
        query_offsets=samples.integers([0, *[1] * (empty + 1), 3]),
        context_lengths=samples.integers([4, *[0] * empty, 10]),
        page_table=batch.page_table[[0] * (empty + 1) + [1]],
    )
    assert_near(fast.attend(query, layer, crowded), plain.attend(query, layer, batch))


def test_pages_past_two_to_the_31_elements(gpu, dtype, samples):
    shape = (2**31 // (2 * 16 * 64) + 8, 2, 1, 16, 64)
    size = 2 * torch.Size(shape).numel()
    try:
        if gpu.device.type == "cpu":
            cache = torch.frombuffer(mmap.mmap(-1, size), dtype=dtype).view(shape)
        else:
            cache = torch.empty(shape, dtype=dtype, device=gpu.device)
    except (OSError, torch.OutOfMemoryError):
        pytest.skip("needs 4 GiB of memory")
    fast, plain = pair(gpu, dtype)
    batch, shift = samples.batch([(0, 18)]), len(cache) - 3
    layer = samples.attention(batch, 2, 1, 64, dtype)
    far_batch = replace(batch, slots=batch.slots + 16 * shift, page_table=batch.page_table + shift)
    far_layer, qkv = replace(layer, cache=cache), samples.normal(18, 4 * 64)
    got = fast.attend(fast.rope_and_store(qkv, far_layer, far_batch), far_layer, far_batch)
    assert_near(got, plain.attend(plain.rope_and_store(qkv, layer, batch), layer, batch))
    full_page = int(batch.page_table[0, 0])
    assert_near(cache[shift + full_page], layer.cache[full_page])


@pytest.mark.parametrize(
    ("head_dim", "stores", "options"),
    [
        (64, True, {}),
        (128, True, {"has_norms": True}),
        (80, True, {"has_rope": False}),
        (128, True, {"unturned": 32}),
        (512, True, {"unturned": 384, "has_norms": True, "has_value_norm": True}),
        (64, False, {"has_norms": True}),
    ],
    ids=str,
)
def test_rope_and_the_kv_write(gpu, dtype, samples, head_dim, stores, options):
    fast, plain = pair(gpu, dtype)
    batch = samples.batch(MIXED)
    batch.slots[3] = -1
    layer = replace(samples.attention(batch, 6, 2, head_dim, dtype, **options), stores=stores)
    layer.cache.nan_to_num_(7)
    twin, qkv = (
        replace(layer, cache=layer.cache.clone()),
        samples.normal(len(batch.ids), (6 + 4 * stores) * head_dim),
    )
    assert_near(fast.rope_and_store(qkv, layer, batch), plain.rope_and_store(qkv, twin, batch))
    assert_near(layer.cache, twin.cache)


def test_fp8_is_written_and_read_exactly_as_pytorch_does(gpu):
    dtype, samples = torch.float16, Samples(gpu.device, torch.float16)
    fast, _ = pair(gpu, dtype, FP8)
    every_half = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, torch.inf, -torch.inf)
    batch = samples.batch([(0, 1)])
    layer = samples.attention(batch, 128, 128, 512, FP8, has_rope=False)
    fast.rope_and_store(every_half.repeat(3)[None].to(gpu.device), layer, batch)
    written = layer.cache[1, 1, :, 0].flatten().cpu()
    assert torch.equal(
        written.view(torch.uint8), every_half.float().clamp(-448, 448).to(FP8).view(torch.uint8)
    )

    # With one key, attention returns its value.
    codes = torch.arange(256).byte().view(FP8).float().nan_to_num(0).to(FP8).to(gpu.device)
    layer = samples.attention(batch, 2, 2, 128, FP8)
    layer.cache.view(torch.uint8)[1, 1, :, 0] = codes.view(torch.uint8).view(2, 128)
    assert torch.equal(fast.attend(samples.normal(1, 256), layer, batch)[0], codes.to(dtype))


@pytest.mark.parametrize("width", [72, 576, 4096])
@pytest.mark.parametrize("has_bias", [False, True])
def test_add_with_norm(gpu, dtype, samples, width, has_bias):
    fast, plain = pair(gpu, dtype)
    x, norm = samples.normal(3, width) + 2, samples.norm(width, has_bias)
    for residual in (None, samples.normal(3, width)):
        for got, expected in zip(
            fast.add_norm(x, residual, norm), plain.add_norm(x, residual, norm), strict=True
        ):
            assert_near(got, expected)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize(("gated", "width"), [(False, 72), (True, 2 * 1100)])
def test_activations(gpu, dtype, samples, activation, gated, width):
    fast, plain = pair(gpu, dtype)
    x = 3 * samples.normal(3, width)
    assert_near(fast.activate(x, activation, gated), plain.activate(x, activation, gated))


def test_kernels_take_views_as_the_reference_may_give_them(gpu, dtype, samples):
    fast, _ = pair(gpu, dtype, deterministic=True)
    batch, draws, norm = samples.batch([(0, 3)]), samples.draws([(1, 0, 1, 0)] * 3), samples.norm(96)
    layer, wider = (samples.attention(batch, heads, 1, 32, dtype) for heads in (1, 3))
    packed, view = fast.pack_linear(samples.normal(16, 96)), samples.normal(3, 200)[:, :96]
    calls = [
        lambda x: fast.add_norm(x, x, norm)[0],
        lambda x: fast.activate(x, "silu", True),
        lambda x: fast.linear(x, packed),
        lambda x: fast.rope_and_store(x, layer, batch),
        lambda x: fast.attend(x, wider, batch),
    ]
    assert [torch.equal(call(view), call(view.contiguous())) for call in calls] == [True] * len(calls)
    logits = samples.normal(3, 200, dtype=torch.float32)[:, :96]
    assert torch.equal(fast.sample(logits, draws), reference.sample(logits, draws))


def test_float16_overflow_gives_neither_inf_nor_nan(gpu):
    samples, (fast, _) = Samples(gpu.device, torch.float16), pair(gpu, torch.float16)
    x = torch.full([1, 64], 6e4, dtype=torch.float16, device=gpu.device)
    x[0, 0] = torch.inf
    assert fast.activate(x, "silu", True).eq(65504).all()
    normed, total = fast.add_norm(x, x.clamp(max=6e4), samples.norm(64))
    assert normed.isfinite().all()
    assert total[0, 1] == 12e4


def check_linear(gpu, dtype, quantization, rows, outputs=70, inputs=328, **epilogue):
    samples, host = Samples(gpu.device, dtype), Samples(torch.device("cpu"), dtype)
    fast, plain = pair(gpu, dtype, None, quantization, deterministic=quantization is None)
    weight, bias = host.normal(inputs, outputs).T / 16, host.normal(outputs)
    x, tolerance = samples.normal(rows, inputs), None
    if quantization == "fp8":
        # The reference does not round its inputs, so they come rounded. A card sums fp8 in fewer bits.
        x, tolerance = quantize(x, "fp8", gpu.device).dense().to(dtype), TOLERANCE[torch.bfloat16]
    got = fast.linear(x, fast.pack_linear(weight, bias, **epilogue))
    assert_near(got, plain.linear(x, plain.pack_linear(weight, bias, **epilogue)), tolerance)


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(3, 32, 112), *(pytest.param(rows, 4096, 14336, marks=ON_A_CARD) for rows in (1, 64, 512))],
)
def test_matmul_in_the_shape_of_a_down_projection(gpu, dtype, quantization, rows, outputs, inputs):
    if gpu.device.type == "cpu":
        gpu.capability = 90
    check_linear(gpu, dtype, quantization, rows, outputs, inputs)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(2, 70, 1100), (17, 32, 512), (65, 70, 100), (257, 130, 72)]
)
def test_matmul_at_every_tile_and_remainder(gpu, dtype, quantization, rows, outputs, inputs):
    check_linear(gpu, dtype, quantization, rows, outputs, inputs)


@pytest.mark.parametrize("form", FORMS)
def test_matmul_on_each_form_that_checkpoints_come_in(gpu, dtype, samples, form, monkeypatch):
    monkeypatch.setattr("upwell_engine.kernels.gpu.kernels.check_matrix", lambda *_: None)
    torch.manual_seed(0)
    (fast, plain), weight = pair(gpu, dtype), random_quantized(35, 336, form)
    for x in (samples.normal(2, 336), samples.normal(33, 336)):
        assert_near(fast.linear(x, fast.pack_linear(weight)), plain.linear(x, plain.pack_linear(weight)))


def test_a_gated_layer_and_an_empty_batch(gpu, dtype, samples):
    check_linear(gpu, dtype, "int8", 3, activation="silu", gated=True)
    fast, _ = pair(gpu, dtype, None, "int8")
    packed = fast.pack_linear(torch.ones(32, 64, dtype=dtype), activation="silu", gated=True)
    normed, _ = fast.add_norm(samples.normal(0, 64), samples.normal(0, 64), samples.norm(64))
    assert fast.linear(normed, packed).shape == (0, 16)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_deterministic_matmul_gives_a_row_the_same_bits_in_any_batch(gpu, dtype, samples, quantization):
    fast, _ = pair(gpu, dtype, None, quantization, deterministic=True)
    packed, x = fast.pack_linear(samples.normal(32, 512).cpu()), samples.normal(70, 512)
    assert torch.equal(fast.linear(x[67:68].clone(), packed), fast.linear(x, packed)[67:68])


def test_deterministic_attention_gives_a_token_the_same_bits_in_any_chunk(gpu, dtype, samples):
    fast, _ = pair(gpu, dtype, deterministic=True)
    batch = samples.batch([(100, 140)])
    layer, query = samples.attention(batch, 3, 1, 64, dtype, window=60), samples.normal(40, 3 * 64)
    together = fast.attend(query, layer, batch)
    for token in (0, 26, 39):
        alone = replace(
            batch, query_offsets=samples.integers([0, 1]), context_lengths=samples.integers([101 + token])
        )
        assert torch.equal(fast.attend(query[token][None].clone(), layer, alone)[0], together[token])


@pytest.mark.parametrize("vocabulary", [259, 5000])
def test_sampling_draws_the_reference_tokens(gpu, samples, vocabulary):
    kinds = [(0, 5, 0.5, 0), (1, 0, 1, 0), (9, 1, 1, 0), (9, 3, 1, 0), (9, 10**6, 1, 0), (2, 0, 0.3, 0)]
    kinds += [(9, 8, 0.4, 0), (1, 0, 1e-6, 0), (3, 0, 1, 0.6), (1e-5, 0, 1, 0), (9, 50, 0.9, 0.8)]
    draws = samples.draws(kinds * 2)
    logits = 2 * samples.normal(2 * len(kinds), vocabulary, dtype=torch.float32)
    # The second half has many ties, and banned tokens.
    logits[len(kinds) :].round_()[:, ::3] = -torch.inf
    before = logits.clone()
    assert sampling.sample(logits, draws).tolist() == reference.sample(logits, draws).tolist()
    assert torch.equal(logits, before)


def test_sampling_gives_a_valid_token_whatever_the_logits(gpu, samples):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf, 3e38], device=gpu.device)[:, None].repeat(1, 70)
    logits[3, ::2] = -3e38
    tokens = sampling.sample(logits, samples.draws([(0.7, 5, 0.9, 0.1)] * 4))
    assert all(0 <= token < 70 for token in tokens.tolist())

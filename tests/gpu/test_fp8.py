"""fp8 weights, activations and KV caches."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.foreign import copy_fixture, error_against_maker
from tests.support.models import loaded
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu import kernels, rowwise, self_check
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.self_check import row_error
from upwell_engine.kernels.quantization import FP8, quantize
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.runtime.cache_scales import cache_scales
from upwell_engine.runtime.scoring import Scorer
from upwell_engine.settings import EngineSettings

FIXTURE = "llm-compressor-fp8"
SMALL = {"dtype": "float16", "enforce_eager": True, "max_num_batched_tokens": 8}


@pytest.fixture
def scaled(gpu, monkeypatch):
    """The shape of the weights in each call of PyTorch's scaled matmul."""
    if gpu.device.type == "cpu":
        gpu.capability = 90
    if not gpu.multiplies_fp8:
        pytest.skip("this GPU cannot multiply in fp8")
    calls, real = [], torch._scaled_mm

    def scaled_mm(x, weight, *scales, **options):
        # What a GPU demands, and a CPU does not.
        assert x.is_contiguous() and weight.T.is_contiguous() and all(s.is_contiguous() for s in scales)
        assert weight.shape[0] % 16 == weight.shape[1] % 16 == 0
        calls.append(tuple(weight.T.shape))
        return real(x, weight, *scales, **options)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return calls


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {})
    monkeypatch.setattr(kernels, "check_matrix", lambda *_: None)


def rewrite(folder, change_tensors, settings=None):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change_tensors(tensors), folder / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_each_token_is_rounded_with_a_scale_of_its_own(gpu, dtype):
    x = Samples(gpu.device, dtype).normal(3, 80) * torch.tensor([[1e3], [1e-3], [0]]).to(gpu.device, dtype)
    (codes, scales), expected = rowwise.round_to_fp8(x), quantize(x, "fp8", gpu.device)
    torch.testing.assert_close(scales, expected.scales, rtol=1e-5, atol=0)
    # A tie may go either way.
    assert (codes.float() != expected.codes.float()).sum() <= 4
    assert row_error(codes.float() * scales, x) < 0.04


@pytest.mark.parametrize(
    ("outputs", "inputs", "deterministic", "calls"),
    [(32, 96, False, [(32, 96)]), (32, 96, True, []), (35, 96, False, []), (32, 100, False, [])],
)
def test_what_the_scaled_matmul_cannot_take_stays_fp8(
    gpu, dtype, scaled, unchecked, outputs, inputs, deterministic, calls
):
    fast, samples = (
        kernels.GpuKernels(gpu, dtype, None, "fp8", deterministic=deterministic),
        Samples(gpu.device, dtype),
    )
    weight = samples.normal(outputs, inputs) * samples.normal(outputs, 1).exp()
    packed, x = fast.pack_linear(weight.cpu()), samples.normal(3, inputs)
    assert packed.weight.codes.dtype == FP8
    assert row_error(packed.weight.dense(), weight) < 0.04
    assert row_error(fast.linear(x, packed), x.float() @ packed.weight.dense().T) < (0.06 if calls else 0.01)
    assert scaled == calls
    assert fast.linear(x[:0], packed).shape == (0, outputs)


def test_an_older_gpu_reads_fp8_weights_as_bytes(gpu, dtype):
    gpu.capability = min(gpu.capability, 80)
    fast, samples = kernels.GpuKernels(gpu, dtype, None, "fp8"), Samples(gpu.device, dtype)
    packed, x = fast.pack_linear(samples.normal(16, 48).cpu()), samples.normal(2, 48)
    assert row_error(fast.linear(x, packed), x.float() @ packed.weight.dense().T) < 0.01


def test_the_scaled_matmul_is_checked_as_weights_load(gpu, dtype, scaled, monkeypatch):
    weight = torch.randn(48, 64).to(dtype)
    kernels.GpuKernels(gpu, dtype, None, "fp8").pack_linear(weight)
    assert scaled
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, weight, *_, **__: x.float() @ weight.float())
    with pytest.raises(LoadError, match="matmul failed the self-check"):
        kernels.GpuKernels(gpu, dtype, None, "fp8").pack_linear(weight)


def test_an_fp8_checkpoint_runs_without_being_widened(tmp_path, scaled, unchecked, monkeypatch):
    monkeypatch.setattr("upwell_engine.checkpoints.checkpoint.Checkpoint.converted", None)
    assert error_against_maker(FIXTURE, copy_fixture(FIXTURE, tmp_path), **SMALL) < 0.06
    # Attention's matrices have one scale each. The MLP's have blocks, which our own kernel takes.
    assert set(scaled) == {(128, 64), (64, 64)}


@pytest.mark.parametrize(
    ("part", "name", "block"), [("mlp", "weight_scale_inv", [32, 32]), ("self_attn", "weight_scale", None)]
)
def test_the_fp8_format_gives_the_same_weights_whole_and_split(tmp_path, part, name, block):
    folder = copy_fixture(FIXTURE, tmp_path)
    original = loaded(Source.open(str(folder))).layers[0]

    def convert(tensors):
        """The other part's matrices become floats, which this format also allows."""
        for scale in [each for each in tensors if each.endswith(".weight_scale")]:
            layer, factors = scale.removesuffix(".weight_scale"), tensors.pop(scale)
            if part in layer:
                tensors[f"{layer}.{name}"] = factors
            else:
                tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].float()
        return tensors

    rewrite(folder, convert, {"quant_method": "fp8", "weight_block_size": block})
    source = Source.open(str(folder))
    source.checkpoint.keeps_fp8 = True

    def held(layer):
        return (layer.mlp.down if block else layer.attention.output).packed.weight

    halves = [held(loaded(source, rank, 2).layers[0]) for rank in (0, 1)]
    assert [half.codes.dtype for half in halves] == [FP8, FP8]
    assert torch.equal(torch.cat([half.dense() for half in halves], dim=1), held(original))


def test_the_cache_holds_keys_and_values_divided_by_their_scales(gpu, dtype):
    samples, plain = Samples(gpu.device, dtype), ReferenceKernels(gpu.device, dtype)
    batch = samples.batch([(0, 3)])
    exact = samples.attention(batch, 1, 1, 32, dtype)
    # Without scales, fp8 would clip these keys and lose these values.
    qkv = samples.normal(3, 96) * torch.tensor([1e-4, 2e3, 5e-4]).repeat_interleave(32).to(gpu.device, dtype)
    expected = plain.attend(plain.rope_and_store(qkv, exact, batch), exact, batch).float()
    for each in (kernels.GpuKernels(gpu, dtype, FP8), plain):
        layer = replace(samples.attention(batch, 1, 1, 32, FP8), rope=exact.rope, cache_scales=(30.0, 1e-5))
        assert row_error(each.attend(each.rope_and_store(qkv, layer, batch), layer, batch), expected) < 0.05


def test_the_scales_of_a_cache_come_from_the_checkpoint(tmp_path):
    folder, name = copy_fixture(FIXTURE, tmp_path), "model.layers.0.self_attn.{}_scale".format

    def scales_with(key, value):
        rewrite(
            folder, lambda tensors: tensors | {name("k"): torch.tensor(key), name("v"): torch.tensor(value)}
        )
        source = Source.open(str(folder))
        return cache_scales(source, loaded(source), torch.device("cpu"), torch.float32, 8)

    assert scales_with([0.5, 3.0], 0.25) == [(3.0, 0.25)]
    with pytest.raises(LoadError, match=r"self_attn\.v_scale is 0"):
        scales_with(1.0, 0.0)


def test_without_stored_scales_they_are_measured(gpu, tmp_path, unchecked):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_tiny_checkpoint(tmp_path, "llama", **shape)
    # The same model, with keys far above fp8's range and values far below.
    gains = {"q_proj": 2**-11, "k_proj": 2**11, "v_proj": 2**-11, "o_proj": 2**11}
    rewrite(tmp_path, lambda tensors: {n: t * gains.get(n.split(".")[-2], 1) for n, t in tensors.items()})
    settings, ids = EngineSettings(model=str(tmp_path), kv_cache_dtype="fp8", **SMALL), [5, 80, 33, 200, 9]
    (logits,) = Scorer(settings, Source.open(str(tmp_path)), 8).logits(ids, 0)
    with torch.no_grad():
        expected = load_reference(tmp_path)[0](torch.tensor([ids])).logits[0]
    assert row_error(logits.cpu(), expected[: len(logits)]) < 0.1

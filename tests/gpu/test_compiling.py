"""Compiles every configuration that we launch, for three generations of GPU."""

import json

import pytest

pytestmark = pytest.mark.slow
# 99 KiB is what the consumer GPUs of sm_80's and sm_90's time allow, and they take the same tiles.
SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
KERNELS = {"_add_norm", "_activate", "_rope_and_store", "_sample", "_penalize", "_mask"}
KERNELS |= {"_plan", "_attend", "_merge", "_matmul"}
KERNELS |= {"_convolve", "_recur", "_gated_norm"}
KERNELS |= {"_route", "_experts_matmul", "_clamped_swiglu", "_combine"}
KERNELS |= {"_lora_down", "_lora_up"}
FROM_CAPABILITY = {"_sum_splits": 80, "_round_to_fp8": 89}


@pytest.fixture(scope="module")
def compiled(compilers):
    for process, _ in compilers.values():
        assert process.wait() == 0
    return {capability: json.loads(report.read_text()) for capability, (_, report) in compilers.items()}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_shared_memory(compiled, capability):
    later = {name for name, least in FROM_CAPABILITY.items() if capability >= least}
    assert {kernel["name"] for kernel in compiled[capability]} == KERNELS | later
    assert [kernel for kernel in compiled[capability] if kernel["shared"] > SHARED_BYTES[capability]] == []


@pytest.mark.parametrize("capability", [80, 90])
def test_attention_and_matmul_use_tensor_cores_and_prefetch_16_bytes_at_a_time(compiled, capability):
    names = "_attend", "_matmul", "_experts_matmul"
    products = [kernel for kernel in compiled[capability] if kernel["name"] in names]
    assert {(kernel["tensor_cores"], kernel["copies_16_bytes"]) for kernel in products} == {(True, True)}
    assert [kernel for kernel in products if kernel["buffers"] < 2] == []


@pytest.mark.parametrize(("capability", "most_rows"), [(80, 16), (90, 2**31)])
def test_a_tile_of_matmul_unpacks_each_weight_once(compiled, capability, most_rows):
    """Before Hopper, a taller tile's warps divide its rows between them, and so repeat the unpacking."""
    assert max(kernel["unpackings"] for kernel in compiled[capability] if kernel["rows"] <= most_rows) == 1


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_no_size_or_alignment_of_a_step_compiles_again(compiled, capability):
    assert [kernel for kernel in compiled[capability] if not kernel["at_start_up"]] == []

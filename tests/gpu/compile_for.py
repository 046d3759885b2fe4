"""`python -m tests.gpu.compile_for 80` compiles what we launch on that GPU, and prints JSON. It needs no GPU.

The real launch code runs, so the compiler sees the arguments and specialisations that a GPU would.
"""

import itertools
import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.experts import MIXTURES, random_weights
from tests.support.quantized import random_quantized
from upwell_engine.kernels.adapters import Adapted
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.self_check import CASES, _adapted_products, _mixtures, _products
from upwell_engine.kernels.interface import DeltaShape, HeadShape, Shapes
from upwell_engine.kernels.quantization import quantize
from upwell_engine.kernels.reference import ACTIVATIONS, ReferenceKernels

CPU = torch.device("cpu")


def shape(family, head_dim, hidden_size, activation, vocab_size):
    gpt2 = family == "gpt2"
    heads = HeadShape(8, 2, head_dim, has_rope=not gpt2, has_norms=family == "qwen3")
    return Shapes(hidden_size, vocab_size, gpt2, {(2048 if gpt2 else 4096, activation, not gpt2)}, {heads})


LLAMA = shape("llama", 128, 4096, "silu", 128256)
MODELS = [LLAMA, shape("gpt2", 64, 768, "gelu_tanh", 50257), shape("qwen3", 128, 4096, "silu", 128256)]
DELTA = DeltaShape(16, 32, 128, 128, 4)
RARER_HEADS = {
    HeadShape(8, 1, 512, has_rope=True, has_norms=True, has_value_norm=True),
    HeadShape(8, 4, 256, has_rope=True, has_norms=True, has_horizons=True),
    HeadShape(8, 2, 64, has_rope=True, has_norms=False, unturned=16, has_softcap=True, has_sinks=True),
}


def experts(name, form):
    weights = random_weights(name, 256, 128, form)
    return ReferenceKernels(CPU, torch.float16).pack_experts(MIXTURES[name], weights)


EXPERTS = [experts("shared, not normalised", torch.float16), experts("clamped, with biases", "MXFP4")]


def compile_instead_of_launching(capability):
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def launch_everything(gpu):
    def launch(kernels, model, *parts):
        for part in parts:
            list(CASES[part](kernels, model, Samples(CPU, kernels.dtype)))

    for dtype in [torch.float16] if gpu.is_before_ampere else [torch.float16, torch.bfloat16]:
        for model, cache_dtype in itertools.product(MODELS, [None, torch.float8_e4m3fn]):
            launch(GpuKernels(gpu, dtype, cache_dtype), model, "norm", "rope", "attention", "activation")
        launch(GpuKernels(gpu, dtype), LLAMA._replace(delta_rules={DELTA}), "delta_rule")
        for activation in ACTIVATIONS:
            launch(GpuKernels(gpu, dtype), shape("llama", 128, 4096, activation, 0), "activation")
        launch(GpuKernels(gpu, dtype), shape("llama", 256, 4096, "silu", 0), "attention")
        launch(GpuKernels(gpu, dtype), LLAMA._replace(attentions=RARER_HEADS), "rope", "attention")
        launch(GpuKernels(gpu, dtype, None, "int4"), LLAMA, "matmul")
        launch(GpuKernels(gpu, dtype, deterministic=True), LLAMA, "matmul")
        list(_adapted_products(GpuKernels(gpu, dtype), Samples(CPU, dtype)))
    # Between them, these have every array, both widths of code and both lengths of a run.
    for form in ("Q4_K", "Q6_K", "Q4_0"):
        matrix = random_quantized(48, 4096, form)
        list(_products(GpuKernels(gpu, torch.float16), matrix, Samples(CPU, torch.float16)))
    # PyTorch's scaled matmul takes the first, where the GPU has it, and ours the second.
    for outputs in (48, 49):
        matrix = quantize(torch.ones(outputs, 4096), "fp8", CPU)
        next(_products(GpuKernels(gpu, torch.float16), matrix, Samples(CPU, torch.float16)))
    for each in EXPERTS:
        list(_mixtures(GpuKernels(gpu, torch.float16), each, Samples(CPU, torch.float16)))
    for model in MODELS:
        launch(GpuKernels(gpu, torch.float16), model, "sampling")


def launch_other_steps(gpu):
    """Sizes that are 1, or divide by 16, or neither, with the batch's tensors at odd addresses."""
    kernels, samples = GpuKernels(gpu, torch.float16, None, "int8"), Samples(CPU, torch.float16)
    packed = kernels.pack_linear(samples.normal(48, 4096))
    for spans in [(0, 1)], [(255, 256)] * 16, [(0, 7), (20, 21)], [(0, 80)]:
        states = samples.state_batch([(0, [-1] * (end - start)) for start, end in spans])
        batch = replace(
            samples.batch(spans), state_reads=states.state_reads, state_writes=states.state_writes
        )
        layer, tokens = samples.attention(batch, 16, 1, 128, torch.float16), len(batch.ids)
        odd = {
            name: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape)
            for name, t in vars(batch).items()
            if t is not None
        }
        batch = replace(batch, **odd)
        kernels.attend(kernels.rope_and_store(samples.normal(tokens, 18 * 128), layer, batch), layer, batch)
        kernels.delta_rule(*samples.delta_inputs(DELTA, tokens), samples.delta_rule(DELTA, 1), batch)
        x = samples.normal(tokens, 4096)
        kernels.linear(kernels.add_norm(x, x, samples.norm(4096))[0], packed)
        kernels.linear(x, packed, Adapted(kernels.new_adapter_table([48], 4096, False), batch.ids))
        kernels.activate(x, "silu", True)
        for each in EXPERTS:
            kernels.experts(samples.normal(tokens, 256), samples.normal(tokens, 32).float(), each)


def buffers(kernel):
    """The fewest that a loop has for any tile of K, V, weights or inputs. With one, nothing is prefetched."""
    tiles = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d\d+x", kernel.asm["ttgir"])
    return min(map(int, tiles)) if len(tiles) >= 2 else 0


def size(kernel, name):
    sizes = {kernel.src.fn.arg_names[place[0]]: value for place, value in kernel.src.constants.items()}
    return sizes.get(name, 1)


def unpackings(kernel):
    """Of each integer weight. `level` subtracts this constant once for each that a thread unpacks."""
    weights = size(kernel, "OUTPUTS") * size(kernel, "INPUTS")
    return kernel.asm["ptx"].count("0fCB400000") * 32 * kernel.metadata.num_warps / weights


def main(capability):
    compiled, gpu = compile_instead_of_launching(capability), Gpu(CPU, capability, 100)
    launch_everything(gpu)
    at_start_up = set(compiled)
    launch_other_steps(gpu)
    return [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "tensor_cores": "mma.sync" in kernel.asm["ptx"] or "wgmma.mma_async" in kernel.asm["ptx"],
            "copies_16_bytes": "cp.async.cg" in kernel.asm["ptx"],
            "rows": size(kernel, "ROWS"),
            "buffers": buffers(kernel),
            "unpackings": unpackings(kernel),
            "at_start_up": key in at_start_up,
        }
        for key, kernel in compiled.items()
    ]


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))

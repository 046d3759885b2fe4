"""LoRA adapters with random weights, written and run by PEFT."""

import warnings

import peft
import torch

from tests.support.checkpoints import load_reference
from tests.support.quantized import random_quantized
from upwell_engine.kernels.adapters import Adapted, Lora, placed_together
from upwell_engine.kernels.quantization import dense
from upwell_engine.kernels.reference import ReferenceKernels


def write_adapter(base, folder, seed=0, **options):
    """Of rank 4 on all linear layers, unless LoraConfig's `options` differ. Returns the folder."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(load_reference(str(base))[0], peft.LoraConfig(**defaults | options))
        generator = torch.Generator().manual_seed(seed)
        # PEFT starts B at zero, which would hide an adapter that is not applied.
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.normal_(std=0.1, generator=generator)
        model.save_pretrained(folder)
    return str(folder)


def peft_model(base, folder):
    """In float32. `base` is a folder, or a model that is loaded already."""
    network = base if isinstance(base, torch.nn.Module) else load_reference(str(base))[0]
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(network, folder).eval()


def check_adapted_linear(kernels, sizes, gated, *, dtype, tolerance, form=None, alone=range(40)):
    """Against merged weights, on runs and mixes of adapters whose ranks differ and that skip projections."""
    generator = torch.Generator().manual_seed(0)
    inputs = 256 if form else 150

    def normal(*shape):
        return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    weight = random_quantized(sum(sizes), inputs, form) if form else normal(sum(sizes), inputs).to(dtype)
    bias, options = normal(sum(sizes)), {"activation": "silu", "gated": gated}
    packed, table = (
        kernels.pack_linear(weight, bias, **options),
        kernels.new_adapter_table(sizes, inputs, gated),
    )
    merged = {-1: dense(weight).float(), 7: dense(weight).float()}
    for slot, ranks in {0: [16, 16, 16], 3: [0, 19, 2], 255: [1, 0, 0]}.items():
        # Far smaller and larger than float16 holds.
        parts = [
            Lora(normal(rank, inputs) * 1e6, normal(size, rank) * 1e-9, 1e3) if rank else None
            for rank, size in zip(ranks, sizes, strict=False)
        ]
        table.set(slot, placed_together([table.pack(parts)], kernels.new_adapter_memory)[0])
        changes = [
            part.scale * part.up @ part.down if part else torch.zeros(size, inputs)
            for part, size in zip(parts, sizes, strict=True)
        ]
        merged[slot] = merged[-1] + torch.cat(changes)
    # The table's own addresses are all that a call has, so a copy for another process needs these too.
    table.entries.referents = [list(each) for each in table.held.values()]
    chosen = [3, -1, 0, 7, 255, 3, *[0] * 17, *[3] * 14, -1, 255, 0]
    slots = torch.tensor(chosen, dtype=torch.int32, device=kernels.device)
    x = torch.randn(len(slots), inputs, generator=generator).to(kernels.device, dtype)
    got = kernels.linear(x, packed, Adapted(table, slots))
    before = (
        torch.stack([merged[slot] @ row for slot, row in zip(chosen, x.float().cpu(), strict=True)]) + bias
    )
    expected = ReferenceKernels().activate(before, "silu", gated)
    assert ((got.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    unadapted = (slots == -1) | (slots == 7)
    assert torch.equal(got[unadapted], kernels.linear(x, packed)[unadapted])
    for row in alone:
        own = slice(row, row + 1)
        assert torch.equal(got[own], kernels.linear(x[own], packed, Adapted(table, slots[own].clone())))

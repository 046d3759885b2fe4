"""Random matrices in each form that a quantised checkpoint is read into."""

import torch

from upwell_engine.kernels.quantization import Quantized

# Bits, group, block, the scales' type, and what else it has.
FORMS = {
    "Q4_0": (4, 32, 32, torch.float16, ()),
    "Q4_1": (4, 32, 32, torch.float16, ("offsets",)),
    "Q8_0": (8, 32, 32, torch.float16, ()),
    "Q3_K": (4, 16, 256, torch.float16, ("multipliers",)),
    "Q4_K": (4, 32, 256, torch.float16, ("offsets", "multipliers", "zeros")),
    "Q5_K": (8, 32, 256, torch.float16, ("offsets", "multipliers", "zeros")),
    "Q6_K": (8, 16, 256, torch.float16, ("multipliers",)),
    "act-order": (4, 48, 48, torch.bfloat16, ("zeros", "order")),
    "int8 with zeros": (8, 96, 96, torch.float32, ("zeros",)),
}


def random_quantized(outputs, inputs, form):
    bits, group, block, dtype, extras = FORMS[form]
    groups, blocks = -(-inputs // group), -(-inputs // block)
    codes = torch.randint(0, 256, (outputs, groups * group * bits // 8), dtype=torch.uint8)
    unit = 2**-bits / (32 if "multipliers" in extras else 1)
    parts = {
        "offsets": (torch.randn(outputs, blocks) * unit).to(dtype),
        "multipliers": torch.randint(-32, 64, (outputs, groups), dtype=torch.int8),
        "zeros": torch.randint(-16, 16, (outputs, groups), dtype=torch.int8),
        "order": torch.randperm(inputs).int(),
    }
    return Quantized(
        codes=codes if bits == 4 else codes.view(torch.int8),
        scales=(torch.randn(outputs, blocks) * unit).to(dtype),
        shape=(outputs, inputs),
        group=group,
        block=block,
        **({"offsets": None} | {name: parts[name] for name in extras}),
    )

"""LoRA in transformers' linear modules. As in PEFT, it applies where a module is called."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from upwell_engine.kernels.adapters import Adapted
from upwell_engine.kernels.interface import Packed
from upwell_engine.models.adapters import Piece
from upwell_engine.models.part import WeightLoader
from upwell_engine.models.wrapped.network import Network


@contextmanager
def watching_rows(network: nn.Module) -> Iterator[dict[nn.Module, bool]]:
    """For each linear module that runs, whether it always gets a row for each token. An expert does not."""
    has_token_rows: dict[nn.Module, bool] = {}
    tokens = 0

    def note_tokens(module: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        nonlocal tokens
        tokens = options["input_ids"].numel()

    def note_rows(module: nn.Module, arguments: Any) -> None:
        fits = len(arguments) == 1 and arguments[0].shape[:-1].numel() == tokens
        has_token_rows[module] = has_token_rows.get(module, True) and fits

    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(note_tokens, with_kwargs=True))
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and ".experts." not in name:
                hooks.enter_context(module.register_forward_pre_hook(note_rows))
        yield has_token_rows


def adapt(network: Network, name: str, module: Any, packed: Packed, loader: WeightLoader) -> None:
    outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
    table = loader.adapters.add([Piece(name, (outputs, inputs), torch.arange(outputs))])
    plain, kernels = module.forward, loader.kernels
    dtype = torch.float32 if kernels.device.type == "cpu" else loader.dtype
    is_head = module is network.module.get_output_embeddings()

    def forward(x: Tensor) -> Any:
        if not network.adapters:
            return plain(x)
        rows = x.reshape(-1, inputs).to(dtype).contiguous()
        fitting = [slots for slots in network.adapters if len(slots) == len(rows)]
        slots = fitting[0] if fitting else network.adapters[0][:1].repeat(len(rows))
        y = kernels.linear(rows, packed, Adapted(table, slots)).view(*x.shape[:-1], outputs)
        y = y if is_head else y.to(x.dtype)
        return y if module.bias is None else y.add_(module.bias)

    module.forward = forward

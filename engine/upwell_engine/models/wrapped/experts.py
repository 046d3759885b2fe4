"""A mixture of experts, for any module that follows transformers' `ExpertsInterface`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Projection = Callable[[Tensor], Tensor]


class Experts:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.stored: dict[str, Tensor] = {name: getattr(module, name) for name in _projections(module)}

    @staticmethod
    def fits(module: Any) -> bool:
        if not hasattr(module, "has_gate") or not hasattr(module, "is_transposed"):
            return False
        return all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _projections(module))

    def run_on(self, pack: Callable[[Tensor], Projection]) -> None:
        """`pack` takes one expert's matrix, [outputs, inputs]."""
        module = self.module
        ups, downs = (
            [pack(each.T if module.is_transposed else each) for each in stored]
            for stored in self.stored.values()
        )
        module.forward = partial(_forward, module, ups, downs)


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _forward(
    module: Any,
    ups: list[Projection],
    downs: list[Projection],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Sorts the tokens by expert, so that each chosen expert is read once."""
    tokens, chosen = top_k_index.shape
    experts, order = top_k_index.flatten().sort()
    used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

    def project(x: Tensor, projections: list[Projection], name: str) -> Tensor:
        y = torch.cat([projections[at](rows) for at, rows in zip(used, x.split(counts), strict=True)])
        return y + getattr(module, f"{name}_bias")[experts] if module.has_bias else y

    up, down = _projections(module)
    x = project(hidden_states[order // chosen], ups, up)
    x = project(module._apply_gate(x) if module.has_gate else module.act_fn(x), downs, down)
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, experts)
    weighted = x[order.argsort()].view(tokens, chosen, -1) * top_k_weights.view(tokens, chosen, 1)
    return weighted.sum(1).to(hidden_states.dtype)

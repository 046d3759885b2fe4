"""Distils a user's own classifier modules."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import IterableDataset, default_collate

from upwell_export.distill.checkpoint import SECONDS_BETWEEN_SAVES, open_checkpoint
from upwell_export.distill.recipe import UNLABELLED, Recipe
from upwell_export.distill.training import train
from upwell_export.errors import ExportError
from upwell_export.modules import copy_module
from upwell_export.source import flatten


def distill_module(
    teacher: Module,
    student: Module,
    dataset: Any,
    *,
    steps: int = Recipe.steps,
    batch_size: int = Recipe.batch_size,
    learning_rate: float = Recipe.learning_rate,
    temperature: float = Recipe.temperature,
    hard_weight: float = Recipe.hard_weight,
    seed: int = Recipe.seed,
    checkpoint: str | Path | None = None,
) -> Module:
    """A copy of `student`, trained on `dataset`: a sequence of (inputs, class number).

    Both modules turn a batch of inputs into logits. With a `checkpoint` folder, the same call resumes.
    """
    recipe = Recipe(steps, batch_size, learning_rate, temperature, hard_weight, seed, spell=str)
    teacher, student = copy_module(teacher).cpu().float().eval(), copy_module(student).cpu().float()
    learning = {name: each for name, each in student.named_parameters() if each.requires_grad}
    if not learning:
        raise ExportError("The student has no parameter that requires a gradient.")
    if (
        not hasattr(dataset, "__len__")
        or not hasattr(dataset, "__getitem__")
        or isinstance(dataset, IterableDataset)
    ):
        raise ExportError(
            f"The dataset must have a length and take an index, which {type(dataset).__name__} does not. "
            "Of a DataLoader, give its .dataset."
        )
    if not len(dataset) or not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
        raise ExportError("The dataset must hold pairs of inputs and a class number, and at least one.")

    def backward(step: int) -> float:
        inputs, labels = default_collate([dataset[row] for row in recipe.rows(step, len(dataset))])
        with torch.no_grad():
            expected = _logits(teacher, inputs)
        logits = _logits(student, inputs)
        if logits.dim() != 2 or logits.shape != expected.shape or logits.shape[1] < 2:
            raise ExportError(
                "Both modules must give [batch, classes] logits, of two classes or more. The teacher gives "
                f"{list(expected.shape)}, and the student {list(logits.shape)}."
            )
        is_whole = isinstance(labels, Tensor) and labels.dim() == 1 and not labels.is_floating_point()
        if not is_whole or labels.long().min() < UNLABELLED or labels.max() >= logits.shape[1]:
            raise ExportError(
                f"Each label must be an integer from 0 to {logits.shape[1] - 1}, or -1 for none."
            )
        loss = recipe.losses(logits, expected, labels.long()).mean()
        loss.backward()
        return loss.item()

    if checkpoint is None:
        train(student, [learning], backward, recipe, None)
        return student
    run = {"teacher": _digest(teacher), "student": _digest(student), "data": len(dataset)} | asdict(recipe)
    with open_checkpoint(Path(checkpoint), run, SECONDS_BETWEEN_SAVES, spell=str) as opened:
        train(student, [learning], backward, recipe, opened)
    return student


def _logits(module: Module, inputs: Any) -> Tensor:
    if isinstance(inputs, Mapping):
        return flatten(module(**inputs))[0]
    return flatten(module(*inputs) if isinstance(inputs, tuple | list) else module(inputs))[0]


def _digest(module: Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(f"{name} {tensor.shape}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()

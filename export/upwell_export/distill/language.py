"""Distils one causal LM into another with the same vocabulary."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from upwell_export.compression.layers import LayeredModel, linear_shapes
from upwell_export.compression.output import CheckpointWriter, new_output
from upwell_export.compression.samples import calibration_tokens
from upwell_export.compression.walk import matmul_dtype
from upwell_export.distill.checkpoint import Checkpoint
from upwell_export.distill.recipe import Recipe
from upwell_export.distill.teacher import Teacher, centred
from upwell_export.distill.training import History, Phase, train
from upwell_export.errors import ExportError

DEFAULTS: dict[str, Any] = {"batch_size": 4, "temperature": 1.0}
LENGTH = 256
MOST_SAMPLED = 1024
LOGITS_AT_ONCE = 3 << 21
# A float32 weight, its gradient, two moments, and a bfloat16 copy or a mask of zeros.
BYTES_TO_TRAIN = 18
PROGRAM_BYTES = 1e9
# Beyond this, each layer's activations are computed again on the way back instead of being kept.
MOST_ACTIVATION_BYTES = 2e9


class LanguageTask:
    def __init__(
        self,
        teacher: str,
        student: str,
        recipe: Recipe,
        data: Path | None,
        length: int,
        layers_at_once: int | None,
        memory: int,
    ) -> None:
        self.teacher, self.student = LayeredModel(teacher), LayeredModel(student)
        ours, theirs = self.student.architecture, self.teacher.architecture
        if ours.vocab_size != theirs.vocab_size:
            raise ExportError(
                f"{student} cannot learn from {teacher}: their vocabularies differ, with "
                f"{ours.vocab_size:,} and {theirs.vocab_size:,} tokens."
            )
        if self.student.tokenizer.vocabulary() != self.teacher.tokenizer.vocabulary():
            raise ExportError(f"{student} cannot learn from {teacher}: their vocabularies differ.")
        self._recipe, self._data = recipe, data
        self._length = min(length, ours.context, theirs.context)
        self._at_once = min(layers_at_once or ours.layers, ours.layers)
        if recipe.steps < (turns := math.ceil(ours.layers / self._at_once)):
            raise ExportError(
                f"--layers-at-once {self._at_once} makes {turns} turns, so --steps needs as many."
            )
        self._require_memory(memory)

    def _activation_bytes(self) -> int:
        """Of one layer."""
        model = self.student.architecture
        return self._recipe.batch_size * self._length * (48 * model.hidden_size + 12 * model.mlp_size)

    def _require_memory(self, memory: int) -> None:
        model, teacher = self.student.architecture, self.teacher.architecture
        layer = sum(map(math.prod, linear_shapes(model).values()))
        outside = sum(each.numel() for each in self.student.outside_layers().values())
        teacher_layer = sum(map(math.prod, linear_shapes(teacher).values()))
        activations = self._activation_bytes()
        fixed = (
            PROGRAM_BYTES
            + (model.layers * layer + outside) * self.student.dtype.itemsize
            + 12 * model.vocab_size * max(model.hidden_size, teacher.hidden_size)  # Both heads.
            + 8 * teacher_layer
            + max(2 * activations, min(model.layers * activations, MOST_ACTIVATION_BYTES))
        )
        extra = BYTES_TO_TRAIN - self.student.dtype.itemsize
        needed = fixed + self._at_once * layer * extra + self._trains_embeddings() * outside * extra
        if needed > memory:
            fitting = min(int((memory - fixed) // (layer * extra)), model.layers - 1)
            remedy = f"Give --layers-at-once {fitting}" if fitting > 0 else "Lower --batch-size or --length"
            raise ExportError(
                f"Training needs about {needed / 1e9:.1f} GB of memory, and there is {memory / 1e9:.1f} GB. "
                f"{remedy}, or take a smaller student."
            )

    def _trains_embeddings(self) -> bool:
        """A pruned student has its teacher's, which have nothing to learn."""
        tables = (next(iter(each.outside_layers().values())) for each in (self.teacher, self.student))
        return self._at_once == self.student.architecture.layers and not torch.equal(*tables)

    def run(self, checkpoint: Checkpoint, output: Path) -> list[str]:
        recipe = self._recipe
        wanted = recipe.steps * recipe.batch_size
        count = wanted if self._data else min(wanted, MOST_SAMPLED)
        tokens = checkpoint.lessons(
            lambda: calibration_tokens(self.teacher, self._data, count, self._length, recipe.seed).int()
        ).long()
        network = self._load()
        history = self._train(network, tokens, checkpoint)
        with new_output(output) as staged:
            writer = CheckpointWriter(staged)
            for name, parameter in network.named_parameters():
                writer.add({name: parameter.detach().to(self.student.dtype)})
            writer.finish(self.student.config, self.student.folder)
        origin = f"of {self._data}" if self._data else "sampled from the teacher"
        return [
            f"Data: {tokens.numel():,} tokens {origin}, read {wanted / len(tokens):.3g} times",
            str(history),
        ]

    def _load(self) -> Any:
        network = transformers.AutoModelForCausalLM.from_pretrained(
            self.student.folder, dtype=self.student.dtype
        )
        for parameter in network.parameters():
            if parameter.dim() == 1:  # Norms and biases join a float32 residual stream.
                parameter.data = parameter.data.float()
        model = self.student.architecture
        linears = tuple(linear_shapes(model))
        for name, module in network.named_modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
            elif name.endswith(linears):
                module.forward = partial(_linear, module, model.family.inputs_first)
        if self._at_once < model.layers or self._activation_bytes() * model.layers > MOST_ACTIVATION_BYTES:
            for layer in network.get_submodule(model.family.root + model.family.layer.removesuffix(".{}.")):
                layer.forward = partial(recomputed, layer.forward, use_reentrant=False)
        return network

    def _phases(self, network: Any) -> list[Phase]:
        """A few layers at a time is block coordinate descent, as in Luo et al., 2024."""
        model, parameters = self.student.architecture, dict(network.named_parameters())
        if self._trains_embeddings():
            return [parameters]
        prefixes = [model.family.root + model.family.layer.format(index) for index in range(model.layers)]
        groups = [prefixes[at : at + self._at_once] for at in range(0, model.layers, self._at_once)]
        groups[-1].append(f"{model.family.root}{model.family.final_norm}.")
        return [
            {name: each for name, each in parameters.items() if name.startswith(tuple(group))}
            for group in groups
        ]

    def _train(self, network: Any, tokens: Tensor, checkpoint: Checkpoint) -> History:
        recipe, dtype = self._recipe, matmul_dtype()
        teacher = Teacher(self.teacher, tokens[:, :-1], recipe)
        weight = network.get_output_embeddings().weight
        fixed_head = None if self._trains_embeddings() else centred(weight.detach())
        rows_at_once = max(64, LOGITS_AT_ONCE // len(weight))

        def backward(step: int) -> float:
            batch, expected = tokens[recipe.rows(step, len(tokens))], teacher.states(step)
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                states = network.base_model(batch[:, :-1], use_cache=False)[0].flatten(0, 1).to(dtype)
            head = centred(weight) if fixed_head is None else fixed_head
            # All logits at once would outweigh the model. So the graph is cut here, and they go in pieces.
            ends = [each for each in (states, head) if each.requires_grad]
            states, head = (each.detach().requires_grad_(each.requires_grad) for each in (states, head))
            total, parts = 0.0, (each.split(rows_at_once) for each in (expected, batch[:, 1:].flatten()))
            for start, theirs, labels in zip(range(0, len(states), rows_at_once), *parts, strict=True):
                logits = states[start : start + rows_at_once] @ head.T
                loss = recipe.losses(logits, theirs @ teacher.head.T, labels).sum() / len(states)
                loss.backward()
                total += loss.item()
            torch.autograd.backward(ends, [each.grad for each in (states, head) if each.grad is not None])
            return total

        return train(network, self._phases(network), backward, recipe, checkpoint)


def _linear(module: Any, inputs_first: bool, x: Tensor) -> Tensor:
    """Converts the weight for this one use, so that layers which are not learning stay at 16 bits."""
    weight = module.weight.to(matmul_dtype())
    return F.linear(x, weight.T if inputs_first else weight, module.bias)

"""Distils a Hugging Face sequence classifier into another, or into an encoder that gets a new head."""

import os
import random
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_export.checkpoints import TOKENIZER_FILES, position_limit
from upwell_export.compression.account import spell_bytes
from upwell_export.compression.output import new_output
from upwell_export.compression.progress import progress
from upwell_export.distill.checkpoint import Checkpoint
from upwell_export.distill.examples import read_examples
from upwell_export.distill.recipe import UNLABELLED, Recipe
from upwell_export.distill.training import train
from upwell_export.errors import ExportError, explained

FEWEST_EXAMPLES = 10
MOST_HELD_OUT = 1000
TEXTS_AT_ONCE = 32


class _Classifier:
    def __init__(self, name: str, length: int, classes: list[str] | None = None) -> None:
        """A student is given its teacher's `classes`."""
        folder = fetch_checkpoint(name)
        # transformers would make up a tokenizer that knows no words.
        if not any((folder / file).exists() for file in TOKENIZER_FILES):
            raise ExportError(f"{name} has no tokenizer.")
        with explained(f"Cannot load {name} as a classifier.", keep_ours=True):
            # By name, since the engine does not download an encoder's vocab.txt.
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                os.path.expanduser(name), trust_remote_code=False
            )
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if classes:
                _adopt(config, name, classes)
            self.network, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        body = f"{self.network.base_model_prefix}."
        for key in sorted(loading["missing_keys"]):
            if not classes or (key.startswith(body) and "pooler" not in key):
                raise ExportError(f"{name} lacks weights that it needs, such as {key}.")
        if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
            raise ExportError(f"{name} does not choose one of several classes, which distillation needs.")
        if self.tokenizer.pad_token is None:  # Decoders come without one.
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if self.tokenizer.pad_token is None:
            raise ExportError(f"The tokenizer of {name} has no token to pad with.")
        if getattr(self.network.config, "pad_token_id", None) is None:
            self.network.config.pad_token_id = self.tokenizer.pad_token_id
        self.classes = _classes(config)
        self._length = min(length, self.tokenizer.model_max_length, position_limit(self.network) or length)

    def logits(self, texts: list[str]) -> Tensor:
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self._length, return_tensors="pt"
        )
        return self.network(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits

    @torch.no_grad()
    def read(self, texts: list[str], description: str) -> Tensor:
        starts = progress(range(0, len(texts), TEXTS_AT_ONCE), description, unit="batch")
        return torch.cat([self.logits(texts[at : at + TEXTS_AT_ONCE]) for at in starts])

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        # The last call's padding and truncation would be saved with it.
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.no_padding()
            backend.no_truncation()
        self.tokenizer.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):  # They are made for their owner alone.
            shutil.copymode(folder / "config.json", file)

    def size(self) -> str:
        return spell_bytes(sum(each.nbytes for each in self.network.parameters()))


def is_classifier(architectures: Any) -> bool:
    return any(str(each).endswith("ForSequenceClassification") for each in architectures or ())


def _classes(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def _adopt(config: Any, name: str, classes: list[str]) -> None:
    own = _classes(config)
    ours, theirs = ([each.lower() for each in names] for names in (own, classes))
    reordered = ours != theirs and sorted(ours) == sorted(theirs)
    if is_classifier(config.architectures) and (len(own) != len(classes) or reordered):
        raise ExportError(f"{name} has the classes {', '.join(own)}, and the teacher {', '.join(classes)}.")
    config.id2label = dict(enumerate(classes))
    config.label2id = {each: index for index, each in enumerate(classes)}


class ClassifierTask:
    def __init__(self, teacher: str, student: str, recipe: Recipe, data: Path, length: int) -> None:
        self._recipe, self._data = recipe, data
        self._teacher = _Classifier(teacher, length)
        examples = read_examples(data, self._teacher.classes)
        if len(examples) < FEWEST_EXAMPLES:
            raise ExportError(f"{data} has {len(examples)} examples, and training needs {FEWEST_EXAMPLES}.")
        random.Random(recipe.seed).shuffle(examples)
        self._held = min(len(examples) // 10, MOST_HELD_OUT)
        self._unused = max(0, len(examples) - self._held - recipe.steps * recipe.batch_size)
        del examples[len(examples) - self._unused :]  # The teacher need not read what no step will.
        self._texts = [text for text, _ in examples]
        self._labels = torch.tensor([label for _, label in examples])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)  # For a new head.
            self._student = _Classifier(student, length, self._teacher.classes)

    def run(self, checkpoint: Checkpoint, output: Path) -> list[str]:
        recipe, student, texts, labels = self._recipe, self._student, self._texts, self._labels
        expected = checkpoint.lessons(lambda: self._teacher.read(texts, "Asking the teacher"))
        held, used = self._held, len(texts) - self._held
        before = student.read(texts[:held], "Scoring the student")

        def backward(step: int) -> float:
            rows = [held + row for row in recipe.rows(step, used)]
            loss = recipe.losses(
                student.logits([texts[row] for row in rows]), expected[rows], labels[rows]
            ).mean()
            loss.backward()
            return loss.item()

        history = train(
            student.network, [dict(student.network.named_parameters())], backward, recipe, checkpoint
        )
        after = student.read(texts[:held], "Scoring the student")
        with new_output(output) as staged:
            student.save(staged)
        labelled = int((labels[held:] != UNLABELLED).sum())
        return [
            f"Data: {used:,} examples of {self._data}, {labelled:,} labelled, "
            f"read {recipe.steps * recipe.batch_size / used:.3g} times"
            + (f"; more --steps would use another {self._unused:,}" if self._unused else ""),
            str(history),
            f"On {held:,} more that were held out (teacher -> student before -> after):",
            f"  {'size':<17}{self._teacher.size()} -> {student.size()} -> {student.size()}",
            *_scores([expected[:held], before, after], labels[:held]),
            "`upwell export` turns it into a Triton model.",
        ]


def _scores(logits: list[Tensor], labels: Tensor) -> list[str]:
    """The first logits are the teacher's."""
    answers, known = [each.argmax(1) for each in logits], labels != UNLABELLED
    divergence = Recipe(temperature=1, hard_weight=0).losses
    rows = {
        "accuracy": [f"{(each == labels)[known].float().mean():.1%}" for each in answers if known.any()],
        "KL divergence": [f"{divergence(each, logits[0], labels).mean():.4f}" for each in logits],
        "top-1 agreement": [f"{(each == answers[0]).float().mean():.1%}" for each in answers],
    }
    return [f"  {name:<17}{' -> '.join(values)}" for name, values in rows.items() if values]

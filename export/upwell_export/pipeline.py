"""One export, from start to end: load, capture, convert, check, publish."""

import contextlib
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from upwell_export import check, int8, onnx_graph
from upwell_export.calibration import read_calibration
from upwell_export.capture import capture
from upwell_export.checkpoints import load_checkpoint
from upwell_export.errors import CheckFailed, ExportError, explained
from upwell_export.layout import Case, Layout, find_layout, run_probes
from upwell_export.modules import call_factory, load_module
from upwell_export.report import Report
from upwell_export.repository import publish, require_compatible
from upwell_export.source import Arrays, Run, Source, Task
from upwell_export.torchserve import archive
from upwell_export.triton_models import ARTIFACT_FILES, Serving, build_models

DEFAULT_TOLERANCE = 1e-4
DEFAULT_MIN_COSINE = {"int8": 0.99, "float16": 0.999}
FUSED_TASKS = ("classify", "embed", "rerank")
CHOICES = {
    "format": ("onnx", "torchscript", "torchserve"),
    "task": (None, *get_args(Task)),
    "method": ("auto", "trace", "script"),
    "dtype": ("float32", "float16"),
    "quantize": (None, "dynamic", "static"),
    "provider": ("auto", "cpu", "cuda", "tensorrt"),
}


def export(
    model: str | os.PathLike[str] | torch.nn.Module,
    *,
    name: str,
    repository: str | os.PathLike[str],
    format: Literal["onnx", "torchscript", "torchserve"] = "onnx",
    task: Task | None = None,
    weights: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    output_names: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    method: Literal["auto", "trace", "script"] = "auto",
    optimize: bool | None = None,
    dtype: Literal["float32", "float16"] = "float32",
    quantize: Literal["dynamic", "static"] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    min_cosine: float | None = None,
    max_length: int | None = None,
    max_batch_size: int = 64,
    provider: Literal["auto", "cpu", "cuda", "tensorrt"] = "auto",
    native: bool = False,
) -> Report:
    """Adds `model` to `repository` as the next version of `name`. docs/guides/export.md explains the options.

    `model` is a hub name, a folder, "file.py:factory" or a module. Raises ExportError, or its subclass
    CheckFailed, and then leaves the repository as it was.
    """
    _validate(locals())
    folder = Path(repository).expanduser()
    is_archive, format = format == "torchserve", "torchscript" if format == "torchscript" else "onnx"
    described = {"example_inputs": example_inputs, "dynamic_axes": dynamic_axes}
    described |= {"output_names": output_names, "labels": labels, "weights": weights and Path(weights)}
    with _quiet(), tempfile.TemporaryDirectory(prefix="upwell-export-") as scratch:
        source = _load(model, task, max_length, {k: v for k, v in described.items() if v is not None})
        samples = read_calibration(Path(calibration), source) if calibration else source.probes
        cases = run_probes(source)
        layout = find_layout(source, cases)
        # Dynamic int8 takes one scale from all that runs together, padding included.
        serving = Serving(name, format, native, provider, max_batch_size, shares_runs=quantize != "dynamic")
        models = build_models(source, layout, serving)
        if not is_archive:
            source.notes += require_compatible(folder, models)
        if optimize is None:
            optimize = source.task in FUSED_TASKS and not native and provider != "tensorrt"

        lossy_cosine = DEFAULT_MIN_COSINE.get("int8" if quantize else dtype)
        job = _Job(source, layout, cases, tolerance, min_cosine or lossy_cosine)
        path = Path(scratch, ARTIFACT_FILES[format])
        module, used = capture(source, method)
        with explained(f"The model cannot be converted to {format}.", keep_ours=True):
            if format == "torchscript":
                run = job.write_torchscript(module, path, native)
            else:
                exportable = module if used == "script" else source.module
                run = job.write_onnx(exportable, path, optimize, dtype, quantize, samples)
            agreements, tokens = job.verify(run, exact=lossy_cosine is None)
        latency = check.time_runs(run, source.example)
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        try:
            if is_archive:
                version, artifact = archive.publish(folder, models, path.parent)
            else:
                version = publish(folder, models, path.parent)
                artifact = folder / name / str(version) / path.name
        except OSError as error:
            raise ExportError(f"Cannot write to {folder}: {error}") from error
    return Report(
        name=name,
        version=version,
        artifact=artifact,
        size=size,
        method=used,
        models=[] if is_archive else [each.config.name for each in models],
        shapes=[list(inputs[source.inputs[0].name].shape) for inputs, _ in cases],
        outputs=agreements,
        latency_ms=latency,
        tokens=tokens,
        notes=source.notes,
    )


@dataclass
class _Job:
    source: Source
    layout: Layout
    cases: list[Case]
    tolerance: float
    min_cosine: float | None

    def write_torchscript(self, module: torch.jit.ScriptModule, path: Path, native: bool) -> Run:
        if native and isinstance(module(*self.source.arguments(self.source.example)), dict):
            raise ExportError("Triton's pytorch backend takes a tensor or a tuple from a model, not a dict.")
        module.save(str(path))
        return partial(self.source.run, module=torch.jit.load(path))

    def write_onnx(
        self,
        module: torch.nn.Module,
        path: Path,
        optimize: bool,
        dtype: str,
        quantize: str | None,
        samples: list[Arrays],
    ) -> Run:
        onnx_graph.write(self.source, module, self.layout.outputs, path)
        if optimize:
            onnx_graph.optimize(path, *self.source.heads_and_width, fuse_attention=quantize != "static")
        if quantize or dtype == "float16":
            # A wrong graph could hide within the allowance for rounding.
            self.verify(onnx_graph.open_session(path), exact=True)
        if dtype == "float16":
            onnx_graph.cast_to_float16(path)
        if quantize:
            self.source.notes.append(int8.quantize(path, quantize, samples, self._verify_rounded))
        return onnx_graph.open_session(path)

    def _verify_rounded(self, path: Path) -> None:
        agreements = check.compare(onnx_graph.open_session(path), self.layout.outputs, self.cases)
        check.require(agreements, None, self.min_cosine)

    def verify(self, run: Run, exact: bool) -> tuple[list[check.Agreement], tuple[int, int] | None]:
        agreements = check.compare(run, self.layout.outputs, self.cases)
        check.require(agreements, self.tolerance if exact else None, self.min_cosine)
        if self.source.task != "generate":
            return agreements, None
        agreed, total = check.compare_decoding(run, self.source)
        if exact and agreed < total:
            raise CheckFailed(f"The export decodes other tokens than its source: {agreed} of {total} match.")
        return agreements, (agreed, total)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the libraries warn of is either found by `capture` or tested by the checks."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _load(model: Any, task: str | None, max_length: int | None, described: dict[str, Any]) -> Source:
    if isinstance(model, torch.nn.Module):
        made: dict[str, Any] = {"model": model}
    elif re.fullmatch(r".+\.py:\w+", model := os.path.expanduser(model)):
        made = call_factory(model)
    elif model.endswith(".py"):
        raise ExportError(f"Name the function that builds the model, as in {model}:factory.")
    elif described:
        raise ExportError(f"{', '.join(described)}: only for your own module, not for a checkpoint.")
    else:
        with explained(f"Cannot load {model}.", keep_ours=True):
            return load_checkpoint(model, task, max_length)
    if task:
        raise ExportError("--task is only for a checkpoint, not for your own module.")
    return load_module(**made | described, max_length=max_length)


def _validate(options: dict[str, Any]) -> None:
    for option, choices in CHOICES.items():
        if options[option] not in choices:
            raise ExportError(
                f"--{option} is one of {', '.join(filter(None, choices))}, not {options[option]}."
            )
    is_half, quantize, cosine = options["dtype"] == "float16", options["quantize"], options["min_cosine"]
    needs_onnx = options["optimize"] or is_half or quantize or options["provider"] == "tensorrt"
    length, folder = options["max_length"], Path(options["repository"]).expanduser()
    faults = {
        "--name takes up to 100 letters, digits, '_', '-' and '.', and starts with a letter or digit.": (
            not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", options["name"])
        ),
        "--optimize, --dtype, --quantize and --provider tensorrt need --format onnx.": (
            needs_onnx and options["format"] == "torchscript"
        ),
        "--native is for Triton, not for --format torchserve.": (
            options["native"] and options["format"] == "torchserve"
        ),
        "Choose either --dtype float16 or --quantize.": is_half and quantize,
        "--quantize static and --calibration FILE go together.": (
            (quantize == "static") != bool(options["calibration"])
        ),
        "--tolerance must be 0 or more.": not options["tolerance"] >= 0,
        "--min-cosine must be above 0 and at most 1.": cosine is not None and not 0 < cosine <= 1,
        "--max-length must be at least 1.": length is not None and length < 1,
        "--max-batch-size must be from 1 to 65536.": not 1 <= options["max_batch_size"] <= 65536,
        f"The repository {folder} is not a folder.": folder.exists() and not folder.is_dir(),
    }
    for message, is_fault in faults.items():
        if is_fault:
            raise ExportError(message)

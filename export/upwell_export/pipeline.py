"""One export, from start to end: load, capture, convert, check, publish."""

import contextlib
import logging
import os
import re
import tempfile
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import onnx
import torch
import transformers

from upwell_export import check, fusion, int8, loading, onnx_graph, torch_onnx
from upwell_export.calibration import read_calibration
from upwell_export.capture import capture
from upwell_export.errors import CheckFailed, ExportError, explained
from upwell_export.graphs import GraphSource
from upwell_export.layout import Case, Layout, find_layout, run_probes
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
    "method": ("auto", "export", "trace", "script"),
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
    signature: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    output_names: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    method: Literal["auto", "export", "trace", "script"] = "auto",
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

    `model` is a hub name, a folder, a file, "file.py:factory" or a module. Raises ExportError, or its
    subclass CheckFailed, and then leaves the repository as it was.
    """
    _validate(locals())
    folder = Path(repository).expanduser()
    is_archive, format = format == "torchserve", "torchscript" if format == "torchscript" else "onnx"
    with (
        _quiet(),
        explained("The export fails.", keep_ours=True),
        tempfile.TemporaryDirectory(prefix="upwell-export-") as scratch,
    ):
        source = loading.load(
            model,
            max_length,
            task=task,
            signature=signature,
            weights=weights,
            example_inputs=example_inputs,
            dynamic_axes=dynamic_axes,
            output_names=output_names,
            labels=labels,
        )
        if isinstance(source, GraphSource) and (format == "torchscript" or method != "auto"):
            raise ExportError("--format torchscript and --method are only for a PyTorch model.")
        samples = read_calibration(Path(calibration), source) if calibration else source.probes
        cases = run_probes(source)
        layout = find_layout(source, cases)
        # Dynamic int8 takes one scale from all that runs together, padding included.
        serving = Serving(name, format, native, provider, max_batch_size, shares_runs=quantize != "dynamic")
        models = build_models(source, layout, serving)
        if not is_archive:
            source.notes += require_compatible(folder, models)
        if optimize is None and (source.task not in FUSED_TASKS or native or provider == "tensorrt"):
            optimize = False

        lossy_cosine = DEFAULT_MIN_COSINE.get("int8" if quantize else dtype)
        job = _Job(source, layout, cases, tolerance, min_cosine or lossy_cosine)
        path = Path(scratch, ARTIFACT_FILES[format])
        with explained(f"The model cannot be converted to {format}.", keep_ours=True):
            if format == "torchscript":
                used, run = job.write_torchscript(path, method, native)
            else:
                used = job.write_onnx(path, method)
                run = job.rewrite_onnx(path, optimize, dtype, quantize, samples)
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
    shapes: Sequence[onnx.ValueInfoProto] = ()

    def write_torchscript(self, path: Path, method: str, native: bool) -> tuple[str, Run]:
        module, used = capture(self.source, method)
        if native and isinstance(module(*self.source.arguments(self.source.example)), dict):
            raise ExportError("Triton's pytorch backend takes a tensor or a tuple from a model, not a dict.")
        module.save(str(path))
        return used, partial(self.source.run, module=torch.jit.load(path))

    def write_onnx(self, path: Path, method: str) -> str:
        """Writes a graph that passes the check in float32, and returns the method that made it."""
        source, outputs = self.source, self.layout.outputs
        if isinstance(source, GraphSource):
            # ONNX's checker refuses some operators that ONNX Runtime has.
            onnx_graph.save(source.graph, path, check=False)
            self._verify_exact(path)
            return source.method
        if method == "export" or (
            method == "auto" and not isinstance(source.scriptable, torch.jit.ScriptModule)
        ):
            try:
                with explained("torch.export fails.", keep_ours=True):
                    shapes = torch_onnx.write_exported(source, outputs, path)
                self._verify_exact(path)
                self.shapes = shapes
                return "export"
            except ExportError as error:
                if method == "export":
                    raise
                source.notes.append(
                    f"TorchScript's exporter ran instead. {textwrap.shorten(str(error), 240)}"
                )
        module, used = capture(source, method)
        torch_onnx.write_torchscript(source, module if used == "script" else source.module, outputs, path)
        self._verify_exact(path)
        return used

    def rewrite_onnx(
        self, path: Path, optimize: bool | None, dtype: str, quantize: str | None, samples: list[Arrays]
    ) -> Run:
        """With `optimize` None, the graph is fused only if that keeps its answers."""
        if optimize is not False:
            try:
                self._fuse(path, fuse_attention=quantize != "static")
            except ExportError as error:
                if optimize:
                    raise
                self.source.notes.append(f"Operators are not fused. {error}")
        if dtype == "float16":
            onnx_graph.cast_to_float16(path)
        if quantize:
            self.source.notes.append(int8.quantize(path, quantize, samples, self._verify_rounded))
        return onnx_graph.open_session(path)

    def _fuse(self, path: Path, fuse_attention: bool) -> None:
        with (
            tempfile.TemporaryDirectory(dir=path.parent) as scratch,
            explained("Fusion fails.", keep_ours=True),
        ):
            fused = Path(scratch, path.name)
            fusion.optimize(
                path, fused, *self.source.heads_and_width, fuse_attention=fuse_attention, shapes=self.shapes
            )
            self._verify_exact(fused)
            onnx_graph.save(onnx.load(fused), path)

    def _verify_exact(self, path: Path) -> None:
        """Before any rounding, within whose allowance a wrong graph could hide."""
        with explained("ONNX Runtime cannot load the export."):
            run = onnx_graph.open_session(path)
        self.verify(run, exact=True)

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
    # `disable_progress_bar` would also hide a download's.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, named: bar(*args, **named | {"disable": True})
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        logging.disable(before)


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
        "--method export is for ONNX.": options["method"] == "export" and options["format"] == "torchscript",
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

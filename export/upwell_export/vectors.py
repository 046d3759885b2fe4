"""Finds whether an embedder's new version would give other vectors than the one before."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tokenizers
import torch

from upwell_export import onnx_graph
from upwell_export.errors import explained
from upwell_export.source import Run
from upwell_export.tokenizing import DEFAULT, Prompt
from upwell_export.triton_models import ARTIFACT_FILES, Checkpoint

SAMPLE = " The ferry left at 9:05, naïve Café 猫.\n"
# Distances, as a share of the vectors' length. The second is a cosine of 0.97.
ROUNDING, INT8_ROUNDING = 1e-3, 0.25
ROUNDED_TYPES = {onnx.TensorProto.INT8: INT8_ROUNDING, onnx.TensorProto.FLOAT16: 0.05}


def changed_vectors(repository: Path, name: str, source: Checkpoint) -> str | None:
    """What differs from the newest version, if more than its precision does."""
    with explained(f"Cannot compare this export with the {name} that {repository} holds."):
        step, network = _newest(repository / f"{name}_tokenize"), _newest(repository / name)
        if step and (change := _changed_tokens(step, source)):
            return change
        if network is None:
            return None
        run, allowed = _open(network, source)
        probe = source.probes[1]
        old, new = (each(probe)["embedding"] for each in (run, source.run))
    old_length, new_length = np.linalg.norm(old), np.linalg.norm(new)
    if abs(old_length - new_length) > max(ROUNDING, allowed / 10) * old_length:
        return f"a vector of length {old_length:.3g} would have length {new_length:.3g}"
    if np.linalg.norm(old - new) > allowed * old_length:
        return f"its cosine with the old ones is {np.vdot(old, new) / old_length / new_length:.6f}"
    return None


def _newest(model: Path) -> Path | None:
    versions = (path for path in model.glob("*") if path.name.isdecimal() and any(path.glob("*")))
    return max(versions, key=lambda path: int(path.name), default=None)


def _changed_tokens(step: Path, source: Checkpoint) -> str | None:
    assert source.tokenizer and source.format
    manifest = json.loads((step / "upwell.json").read_bytes())
    old_prompts = manifest.get("prompts", {DEFAULT: asdict(Prompt(["", ""]))})  # Format 1 had none.
    if old_prompts != asdict(source.format)["prompts"]:
        return "its prompts or its chat template differ"
    old = tokenizers.Tokenizer.from_file(str(step / manifest["file"]))
    if old.truncation != source.tokenizer.truncation:
        return f"texts were truncated to {(old.truncation or {}).get('max_length')} tokens"
    return None if old.encode(SAMPLE).ids == source.tokenizer.encode(SAMPLE).ids else "its tokenizer differs"


def _open(network: Path, source: Checkpoint) -> tuple[Run, float]:
    """The stored artifact, and how far its own rounding may have taken it from its source."""
    if (path := network / ARTIFACT_FILES["torchscript"]).exists():
        return partial(source.run, module=torch.jit.load(path)), ROUNDING
    path = network / ARTIFACT_FILES["onnx"]
    types = {each.data_type for each in onnx.load(path, load_external_data=False).graph.initializer}
    return onnx_graph.open_session(path), max(ROUNDED_TYPES.get(each, ROUNDING) for each in types)

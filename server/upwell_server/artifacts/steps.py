"""Opens one version of an exported model, whatever its role. Nothing here needs Triton."""

from pathlib import Path
from typing import Protocol

from upwell_server.artifacts.batching import Answer, Batcher
from upwell_server.artifacts.classify import ClassifyStep
from upwell_server.artifacts.image import PreprocessStep
from upwell_server.artifacts.inputs import Arrays
from upwell_server.artifacts.manifest import Classify, Preprocess, Tokenize, read_manifest
from upwell_server.artifacts.runtimes import load_runtime
from upwell_server.artifacts.text import TokenizeStep


class Step(Protocol):
    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        """For each request, at least the `wanted` outputs, or that request's own error."""


def load_step(folder: Path, gpu: int | None) -> Step:
    manifest = read_manifest(folder)
    if isinstance(manifest, Tokenize):
        return TokenizeStep(manifest, folder)
    if isinstance(manifest, Preprocess):
        return PreprocessStep(manifest)
    if isinstance(manifest, Classify):
        return ClassifyStep(manifest)
    return Batcher(manifest, load_runtime(manifest, folder, gpu))

"""Reads a model's folder in another Triton repository, so that its clients can stay as they are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from upwell_export.errors import ExportError, explained
from upwell_export.graphs import GraphSource
from upwell_export.source import Source

ARTIFACTS = ("model.savedmodel", "model.onnx", "model.pt", "model.graphdef", "model.plan")


@dataclass
class StoredModel:
    folder: Path
    artifact: Path  # Of the newest version.
    config: Any

    @property
    def signature(self) -> str | None:
        return self.config.parameters["TF_SIGNATURE_DEF"].string_value or None

    def carry_over(self, source: Source) -> None:
        """Takes the labels, and notes what clients of the old model must send differently."""
        source.notes.append(f"The source is {self.artifact}.")
        labelled = [each for each in self.config.output if each.label_filename]
        if labelled and isinstance(source, GraphSource):
            source.output_names.sort(key=lambda name: name != labelled[0].name)
        for output in labelled:
            with explained(f"Cannot read the labels of {self.folder}."):
                text = (self.folder / output.label_filename).read_text("utf-8-sig")
            labels = [line.strip() for line in text.rstrip().splitlines()]
            first = source.output_names[0]
            if output.name == first and source.run(source.example)[first].shape[-1:] == (len(labels),):
                source.labels = labels
            else:
                source.notes.append(
                    f"{output.name} loses its {len(labels)} labels: they must fit the first output."
                )
        for tensor in (*self.config.input, *self.config.output):
            if tensor.reshape.shape:
                shape = list(tensor.reshape.shape)
                source.notes.append(f"{tensor.name} is no longer reshaped: it travels as {shape}.")


def read(folder: Path) -> StoredModel | None:
    """None for a folder of any other kind."""
    versions = sorted((int(each.name), each) for each in folder.glob("*/") if each.name.isdecimal())
    file, config = folder / "config.pbtxt", ModelConfig()
    if file.is_file():  # Triton could do without one.
        with explained(f"Cannot read {file}."):
            text_format.Parse(file.read_text("utf-8-sig"), config, allow_unknown_field=True)
    names = [config.default_model_filename] if config.default_model_filename else ARTIFACTS
    for name in names if versions else ():
        if (artifact := versions[-1][1] / name).exists():
            return StoredModel(folder, artifact, config)
    if file.is_file():
        raise ExportError(f"The newest version of the Triton model {folder} has no {' or '.join(names[:3])}.")
    return None

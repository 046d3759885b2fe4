"""Reads the samples from which static quantisation learns each activation's range."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upwell_engine.errors import InvalidArgument
from upwell_engine.images import read_image
from upwell_export.errors import ExportError
from upwell_export.source import Arrays, Source
from upwell_export.triton_models import Checkpoint

MAX_SAMPLES = 256


class Record(NamedTuple):
    line: int
    text: str
    fields: dict[str, Any]


def read_calibration(path: Path, source: Source) -> list[Arrays]:
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return _read_images(path, source)
        if suffix == ".npz":
            return _read_arrays(path, source)
        if suffix not in (".txt", ".jsonl"):
            raise ValueError("its name must end in .txt, .jsonl or .npz")
        if source.tokenizer is None or source.from_ids is None:
            raise ValueError("this model has no tokenizer, so give its inputs as arrays in an .npz file")
        rows = [source.tokenizer.encode(text).ids for text in _spread(read_texts(path))]
        return [source.from_ids([ids]) for ids in rows if ids]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, InvalidArgument) as error:
        raise ExportError(f"Cannot calibrate with {path}: {error}.") from error


def read_texts(path: Path) -> list[str]:
    return [record.text for record in read_records(path)]


def read_records(path: Path) -> list[Record]:
    """One text a line: bare in a .txt file, and under "text" in a .jsonl file."""
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from error
    if "\0" in content:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    lines = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    is_json = path.suffix.lower() == ".jsonl"
    records = [_record(number, line) if is_json else Record(number, line, {}) for number, line in lines]
    if not any(record.text for record in records):
        raise ValueError("it holds no text")
    return records


def field(fields: Mapping[str, Any], name: str) -> Any:
    """The value under `name`, or else under the one key that differs in case or outer spaces."""
    near = [key for key in fields if key.strip().casefold() == name.casefold()]
    if name in near or not near:
        return fields.get(name)
    if len(near) > 1:
        raise ValueError(f'both "{near[0]}" and "{near[1]}" could be "{name}"')
    return fields[near[0]]


def _record(number: int, line: str) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg}") from error
    if not isinstance(record, dict) or not isinstance(text := field(record, "text"), str):
        raise ValueError(f'line {number} is not an object with a string "text"')
    # JSON can spell half a surrogate pair.
    return Record(number, text.encode(errors="replace").decode(), record)


def _read_images(folder: Path, source: Source) -> list[Arrays]:
    if not isinstance(source, Checkpoint) or source.preprocessing is None:
        raise ValueError("a folder of images is only for an image classifier")
    files = sorted(
        file
        for file in folder.rglob("[!.]*")  # macOS leaves a hidden twin beside each file that it copies.
        if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")
    )
    if not files:
        raise ValueError("it holds no .jpg, .png or .webp file")
    pictures = (read_image(str(file), file.read_bytes()).decode() for file in _spread(files))
    return [{"pixel_values": source.preprocessing.apply(picture)[None]} for picture in pictures]


def _read_arrays(path: Path, source: Source) -> list[Arrays]:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an .npz archive")
    with np.load(path) as archive:
        arrays = dict(archive)
    if source.from_ids and len(arrays) == 1 and np.ndim(ids := field(arrays, "input_ids")) == 2:
        arrays = source.from_ids(ids.tolist())
    for tensor in source.inputs:
        array = field(arrays, tensor.name)
        fits = array is not None and array.ndim == len(tensor.shape)
        if array is None or not fits or not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
            raise ValueError(f"it needs an array {tensor.name} of {tensor.dtype} {tensor.shape}")
        if any(
            size != axis
            for size, axis in zip(array.shape, tensor.shape, strict=True)
            if isinstance(axis, int)
        ):
            raise ValueError(f"{tensor.name} is {list(array.shape)}, and the model takes {tensor.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{tensor.name} holds NaN or infinity")
    arrays = {tensor.name: field(arrays, tensor.name).astype(tensor.dtype) for tensor in source.inputs}
    if any(tensor.shape[:1] != ["batch"] for tensor in source.inputs):
        return [arrays]
    counts = {len(array) for array in arrays.values()}
    if len(counts) > 1 or 0 in counts:
        raise ValueError("its arrays must have the same number of rows, and at least one")
    rows = _spread(list(range(counts.pop())))
    return [{name: array[row : row + 1] for name, array in arrays.items()} for row in rows]


def _spread(samples: list) -> list:
    """A file may be sorted by class or length, so its start would not stand for it."""
    return samples[:: -(-len(samples) // MAX_SAMPLES)]

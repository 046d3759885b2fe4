"""`upwell export`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def command(
    model: Annotated[
        str,
        Argument(
            help="A hub name; a checkpoint, SavedModel or Triton model folder; an .onnx, .keras, .h5 or "
            "TorchScript file; or your own module as file.py:factory."
        ),
    ],
    name: Annotated[str, Option(help="The Triton model's name. Using it again adds the next version.")],
    repository: Annotated[Path, Option(help="The model repository to write into.")],
    format: Annotated[
        Literal["onnx", "torchscript", "torchserve"],
        Option(help="The artifact's format. torchserve writes a .mar into a model store."),
    ] = "onnx",
    task: Annotated[
        Literal["classify", "classify-image", "embed", "generate", "rerank"] | None,
        Option(help="What a checkpoint does. Default: read from its config."),
    ] = None,
    signature: Annotated[
        str | None, Option(help="A SavedModel's signature. Default: serving_default.")
    ] = None,
    example_inputs: Annotated[
        Path | None, Option(help="An .npz with an array for each input, where the model needs one.")
    ] = None,
    weights: Annotated[Path | None, Option(help="A .safetensors or torch.save file for your module.")] = None,
    method: Annotated[
        Literal["auto", "export", "trace", "script"],
        Option(help="How to record a PyTorch model. auto tries torch.export, then TorchScript."),
    ] = "auto",
    optimize: Annotated[
        bool | None,
        Option(help="Fuse operators and fold constants. Default: on for text classifiers and retrieval."),
    ] = None,
    dtype: Annotated[Literal["float32", "float16"], Option(help="The type of the weights.")] = "float32",
    quantize: Annotated[Literal["dynamic", "static"] | None, Option(help="Convert to int8.")] = None,
    calibration: Annotated[
        Path | None, Option(help="Samples for --quantize static: .txt, .jsonl, .npz or a folder of images.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="The largest difference allowed in float32, as a share of the largest output.")
    ] = 1e-4,
    min_cosine: Annotated[
        float | None, Option(help="The least cosine allowed. Default: 0.99 for int8, 0.999 for float16.")
    ] = None,
    max_length: Annotated[
        int | None, Option(help="Refuse longer inputs, and truncate texts to this.")
    ] = None,
    max_batch_size: Annotated[int, Option(help="The most rows in one request or batch.")] = 64,
    provider: Annotated[
        Literal["auto", "cpu", "cuda", "tensorrt"], Option(help="Where it runs. auto takes CUDA if usable.")
    ] = "auto",
    native: Annotated[
        bool, Option("--native", help="Write a config for Triton's own onnxruntime or pytorch backend.")
    ] = False,
) -> None:
    """Export a model to ONNX or TorchScript, check it against its source, and write it as a Triton model."""
    options = dict(locals())
    from upwell_export import ExportError, export

    try:
        print(export(**options))
    except ExportError as error:
        sys.exit(f"upwell export: {str(error).rstrip('.')}. The repository is unchanged.")

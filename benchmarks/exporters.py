"""Times models that `torch.export` wrote against the same models from TorchScript's exporter.

    python benchmarks/exporters.py [minilm] [distilgpt2] [resnet]

Each run takes one thread, and the figure is the least CPU time of several.
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers

from upwell_export import fusion, int8, torch_onnx
from upwell_export.checkpoints import load_checkpoint
from upwell_export.layout import find_layout, run_probes
from upwell_export.modules import load_module
from upwell_export.source import Arrays, Source

RUNS = 12
FUSED = ("Attention", "BiasGelu", "FastGelu")


def load(name: str) -> tuple[Source, Arrays]:
    if name == "resnet":
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
        )
        model = transformers.ResNetForImageClassification(config)  # ResNet-18, with random weights.
        source = load_module(model, {"pixel_values": torch.randn(1, 3, 224, 224)}, max_length=None)
        return source, source.example
    checkpoint = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "distilgpt2": "distilbert/distilgpt2"}
    source = load_checkpoint(checkpoint[name], None, None)
    assert source.from_ids
    return source, source.from_ids([list(range(1000, 1032))] * (4 if name == "minilm" else 1))


def milliseconds(paths: list[Path], inputs: Arrays) -> list[float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths]
    best = [float("inf")] * len(paths)
    for _ in range(RUNS):
        for index, session in enumerate(sessions):
            start = time.process_time()
            session.run(None, inputs)
            best[index] = min(best[index], (time.process_time() - start) * 1000)
    return best


def compare(name: str, folder: Path) -> None:
    source, inputs = load(name)
    outputs = find_layout(source, run_probes(source)).outputs
    old, new = paths = [folder / "old.onnx", folder / "new.onnx"]
    torch_onnx.write_torchscript(source, source.module, outputs, old)
    shapes = {old: [], new: torch_onnx.write_exported(source, outputs, new)}
    for step in ("plain", "--optimize", "int8"):
        details = []
        for path in paths:
            if step == "--optimize":
                fusion.optimize(path, path, *source.heads_and_width, fuse_attention=True, shapes=shapes[path])
                counts = Counter(node.op_type for node in onnx.load(path).graph.node)
                details.append(" ".join(f"{counts[each]} {each}" for each in FUSED if counts[each]))
            elif step == "int8":
                mode = "static" if name == "resnet" else "dynamic"
                details.append(int8.quantize(path, mode, [inputs], lambda path: None))
        before, after = milliseconds(paths, inputs)
        print(
            f"{name} {step}: TorchScript {before:.1f} ms, torch.export {after:.1f} ms",
            *details,
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "distilgpt2", "resnet"])
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))

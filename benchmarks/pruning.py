"""What each way of pruning costs in perplexity, and how much of that distillation recovers.

    python benchmarks/pruning.py TRAINING_TEXT TEST_TEXT FOLDER [VARIANT ...]

Models are kept in FOLDER. One that is there already is only scored.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from upwell_engine.settings import EngineSettings
from upwell_export.compression.account import size_on_disk, spell_bytes
from upwell_export.compression.evaluation import evaluate, evaluation_text
from upwell_export.distill.pipeline import distill
from upwell_export.prune.pipeline import prune

PRUNED: dict[str, dict[str, Any]] = {
    "magnitude": {"method": "magnitude"},
    "wanda": {"method": "wanda"},
    "sparsegpt": {"method": "sparsegpt"},
    "small": {"remove_channels": 0.25, "remove_layers": 4},
}
VARIANTS = ["original", *PRUNED, "healed"]


def make(variant: str, arguments: argparse.Namespace) -> str:
    output = arguments.folder / variant
    if variant == "original":
        return arguments.model
    if output.exists():
        return str(output)
    if variant == "healed":
        options = {"data": arguments.training, "steps": arguments.steps, "batch_size": arguments.batch_size}
        print(distill(arguments.model, make("small", arguments), output, **options))
    else:
        text = (
            {}
            if variant == "magnitude"
            else {"calibration": arguments.training, "samples": arguments.samples}
        )
        print(prune(arguments.model, output, **PRUNED[variant], **text))
    return str(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("training", type=Path, help="text to calibrate and train on")
    parser.add_argument("test", type=Path, help="other text, to score")
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", help=f"of {', '.join(VARIANTS)}; by default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=32, help="calibration samples of 512 tokens")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--chunks", type=int, default=20, help="chunks of 512 tokens to score")
    arguments = parser.parse_args()
    if unknown := set(arguments.variants) - set(VARIANTS):
        parser.error(f"unknown variant {unknown.pop()}")
    chunks = evaluation_text([EngineSettings(model=arguments.model)], arguments.test, arguments.chunks)
    for variant in arguments.variants or VARIANTS:
        began = time.process_time()
        model = make(variant, arguments)
        minutes = (time.process_time() - began) / 60
        (quality,) = evaluate([EngineSettings(model=model)], chunks)
        size = spell_bytes(size_on_disk(model))
        print(
            f"{variant:10} perplexity {quality.perplexity:8.2f}  {size}  {minutes:.1f} CPU-minutes",
            flush=True,
        )


if __name__ == "__main__":
    main()

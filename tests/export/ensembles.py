"""Tiny checkpoints for retrieval and images, and an export's real steps, chained without a server."""

import io
import json

import numpy as np
import PIL.Image
import transformers

from tests.export.sources import ENCODER_SIZES, seeded
from upwell_server.artifacts.steps import load_step

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
BERLIN = (
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
)
TEXTS = [
    "A warm, funny film.",
    "",
    " Spaces around \n",
    "猫🙂 Café [SEP] naïve",
    "It drags on and on. " * 300,
]


def write_bert(folder, auto_class=transformers.AutoModel, **config):
    """With a real tokenizer, which has special tokens and token types."""
    settings = ENCODER_SIZES | {"num_hidden_layers": 1, "initializer_range": 0.2} | config
    seeded(lambda: auto_class.from_config(transformers.BertConfig(**settings))).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MS_MARCO).save_pretrained(folder)
    return str(folder)


def write_image_classifier(folder, processor, **config):
    side = processor(images=PIL.Image.new("RGB", (50, 50)))["pixel_values"][0].shape[-1]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    labels = dict(enumerate(["cat", "crane", "dog", "crane"]))
    settings = transformers.ViTConfig(
        **sizes, image_size=side, patch_size=8, initializer_range=0.2, id2label=labels, **config
    )
    seeded(lambda: transformers.ViTForImageClassification(settings)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def image_file(width, height, format="PNG", mode="RGB", **options):
    noise = np.random.default_rng(width).integers(
        256, size=(-(-height // 4), -(-width // 4), 3), dtype=np.uint8
    )
    PIL.Image.fromarray(noise).resize((width, height)).convert(mode).save(
        file := io.BytesIO(), format, **options
    )
    return file.getvalue()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def column(values):
    return np.array([[each if isinstance(each, bytes) else each.encode()] for each in values], object)


def chain(report, *suffixes):
    """A function that runs the network between the steps with these suffixes, and returns every tensor."""
    repository = report.artifact.parents[2]
    first, *others = (f"{report.name}_{suffix}" for suffix in suffixes)
    steps = [
        load_step(repository / name / str(report.version), None) for name in (first, report.name, *others)
    ]

    def run(**inputs):
        tensors = {name: column(values) for name, values in inputs.items()}
        for step in steps:
            (answer,) = step.answer([tensors], {"embedding", "logits"})
            if isinstance(answer, Exception):
                raise answer
            tensors |= answer
        return tensors

    return run

"""Puts a tokenizer in a GGUF file. llama.cpp has its own tokenizers, so ours must be one that it can name."""

import json
import logging
import re
from typing import Any

import gguf

from upwell_engine.checkpoints.gguf import vocabulary
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError

# llama.cpp's name for each way to split text ahead of byte-level BPE.
SPLITTERS: dict[tuple[str | None, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    **{(vocabulary.SPLITTERS[name].pattern,): name for name in ("llama-bpe", "qwen2", "tekken")},
}
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(file: gguf.GGUFWriter, model: LayeredModel) -> None:
    described = json.loads(model.tokenizer.to_json())
    bpe, size = described["model"], model.architecture.vocab_size
    if bpe["type"] != "BPE" or not bpe["merges"]:
        raise _unknown(f"it is {bpe['type']} with no merges")
    pieces = {index: piece for piece, index in model.tokenizer.vocabulary().items()}
    if max(bpe["vocab"].values()) >= size:
        raise _unknown(f"it has {len(bpe['vocab'])} tokens, and the model has only {size} embeddings")
    tokens = [pieces.get(index, f"[PAD{index}]") for index in range(size)]
    types = [gguf.TokenType.NORMAL if index in pieces else gguf.TokenType.UNUSED for index in range(size)]
    for added in described["added_tokens"]:
        if added["id"] < size:  # Some tokenizers add a padding token that their model never got.
            types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED

    marked, bare = model.tokenizer.encode("a"), model.tokenizer.encode("a", add_special_tokens=False)
    if bpe["byte_fallback"]:
        file.add_tokenizer_model("llama")
        file.add_tokenizer_pre("default")
        file.add_add_space_prefix(tokens[bare[0]].startswith("▁"))
        # SentencePiece makes the piece with the best score first, as BPE makes the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        file.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])
        for index, token in enumerate(tokens):
            if BYTE_PIECE.fullmatch(token):
                types[index] = gguf.TokenType.BYTE
            elif token == bpe["unk_token"]:
                types[index] = gguf.TokenType.UNKNOWN
    else:
        file.add_tokenizer_model("gpt2")
        file.add_tokenizer_pre(_splitter(described))
        file.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    file.add_token_list(tokens)
    file.add_token_types(types)

    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)  # It warns about templates for pairs of texts.
    special = gguf.SpecialVocab(model.folder, n_vocab=size)
    special.add_special_token = {"bos": marked[0] != bare[0], "eos": marked[-1] != bare[-1]}
    # A file has three places for tokens that end a reply.
    others = sorted(model.architecture.eos_token_ids - {special.special_token_ids.get("eos")})
    special.special_token_ids |= dict(zip(("eot", "eom"), others, strict=False))
    special.add_to_gguf(file, quiet=True)


def _splitter(described: dict[str, Any]) -> str:
    normalizers = {step["type"] for step in _steps(described["normalizer"], "normalizers")}
    if unknown := normalizers - {"NFC"}:
        raise _unknown(f"it normalises text with {', '.join(sorted(unknown))}")
    steps = _steps(described["pre_tokenizer"], "pretokenizers")
    if not any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps):
        raise _unknown("it is neither SentencePiece's BPE, nor byte-level BPE that adds no space")
    splits = tuple(
        step["pattern"].get("Regex", "Split") if step["type"] == "Split" else step["type"]
        for step in steps
        if step.get("use_regex", True)
    )
    if splits not in SPLITTERS or not all(step.get("individual_digits", True) for step in steps):
        raise _unknown(f"it splits text unlike any of {', '.join(SPLITTERS.values())}")
    return SPLITTERS[splits]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return stage.get(key, [stage]) if stage else []


def _unknown(reason: str) -> ExportError:
    return ExportError(f"This model's tokenizer cannot go in a GGUF file: {reason}. Write a folder instead.")

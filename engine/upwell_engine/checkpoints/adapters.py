"""Reads a PEFT adapter, and refuses whatever in it the engine would not apply."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.checkpoints.adapter_files import read_config, short_name, weights_file
from upwell_engine.checkpoints.hub import VOCABULARIES
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.kernels.adapters import Lora
from upwell_engine.models.adapters import plain_name
from upwell_engine.models.decoder import HEAD
from upwell_engine.options import boolean, json_object, number
from upwell_engine.settings import EngineSettings

MERGE = "merge it into its base with PEFT's merge_and_unload, and serve the result"
# Trainers that save a state dict themselves leave in the adapter's name.
FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
WHOLE = re.compile(r"\.(base_layer|original_module|modules_to_save(\.[^.]+)?)(?=\.[^.]+$)")
UNSUPPORTED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias in LoRA's B",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters, such as experts",
    "trainable_token_indices": "trained token embeddings",
}
# Each of PEFT's variants has an option of one of these two forms. The exceptions affect only training.
VARIANT = re.compile(r"use_.*|.*_config")
HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
# The other ways, such as PiSSA and LoftQ, change the base's weights too.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class AdapterWeights(NamedTuple):
    loras: dict[str, Lora]
    """By plain name."""
    digest: str


@dataclass(frozen=True)
class AdapterReader:
    """Its errors say `it` for the adapter."""

    base: Source
    shapes: Mapping[str, tuple[int, int]]
    max_rank: int

    def read(self, folder: Path) -> AdapterWeights:
        config = read_config(folder)
        _refuse_options(config)
        factors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in _read_tensors(weights_file(folder)).items():
            if found := FACTOR.fullmatch(key):
                if factors.setdefault(found[1], {}).setdefault(found[2], tensor) is not tensor:
                    raise LoadError(f"it holds several adapters' weights for {found[1]}; save each by itself")
            elif not self._is_the_bases(plain_name(WHOLE.sub("", key)), tensor):
                raise LoadError(f"it has its own {key}, and only LoRA on linear layers is supported; {MERGE}")
        if not factors:
            raise LoadError("it holds no LoRA weights")
        self._refuse_added_tokens(folder)
        self._refuse_rescaled_base(str(config.get("base_model_name_or_path")))
        loras, digest = {}, hashlib.blake2b(digest_size=16)
        for module, pair in sorted(factors.items(), key=lambda each: plain_name(each[0])):
            if lora := self._lora(module, pair, config):
                if (name := plain_name(module)) in loras:
                    raise LoadError(f"it has weights for {name} under two names")
                loras[name] = lora
                digest.update(
                    repr((name, lora.scale, lora.down.shape, lora.down.dtype, lora.up.dtype)).encode()
                )
                for factor in (lora.down, lora.up):
                    digest.update(factor.contiguous().view(torch.uint8).numpy().data)
        return AdapterWeights(loras, digest.hexdigest())

    def _lora(self, module: str, pair: dict[str, Tensor], config: dict[str, Any]) -> Lora | None:
        """None if it changes nothing, as in a vision tower after training on text."""
        if len(pair) < 2:
            raise LoadError(f"it lacks {module}.lora_{'B' if 'A' in pair else 'A'}")
        down, up = pair["A"], pair["B"]
        if not all(
            each.is_floating_point() and each.numel() and each.float().isfinite().all() for each in (down, up)
        ):
            raise LoadError(f"its weights for {module} are empty, or are not all finite floats")
        if not up.float().any():
            return None
        if (shape := self.shapes.get(plain_name(module))) is None:
            raise LoadError(
                f"it changes {module}, which is not one of the linear layers of {self.base.model.name} that "
                f"adapters apply to. If this is its base, {MERGE}"
            )
        rank, alpha = (_setting(config, module, *names) for names in (("r", "rank"), ("lora_alpha", "alpha")))
        if down.ndim != 2 or up.ndim != 2 or (len(up), down.shape[1]) != shape:
            raise LoadError(
                f"its {module} has the factors {list(up.shape)} and {list(down.shape)}, but the model's is "
                f"{list(shape)}; it is for another base ({config.get('base_model_name_or_path')})"
            )
        if not len(down) == up.shape[1] == rank:
            raise LoadError(f"its {module} has rank {len(down)}, but its config says {rank:g}")
        if rank > self.max_rank:
            raise LoadError(f"its {module} has rank {rank:g}, and max_lora_rank is {self.max_rank}")
        is_stabilised = boolean("use_rslora", config.get("use_rslora") or False)
        return Lora(down, up, alpha / (math.sqrt(rank) if is_stabilised else rank))

    def _is_the_bases(self, name: str, tensor: Tensor) -> bool:
        """PEFT saves the embeddings and the head with an adapter that targets them, changed or not."""
        checkpoint = self.base.checkpoint
        alike = checkpoint.floats_of_shape(tensor.shape) if tensor.is_floating_point() else []
        # A tied head is stored under the embeddings' name.
        for stored in [each for each in alike if plain_name(each) == name] or alike * (name == HEAD):
            own = checkpoint.read(stored, *tensor.shape)
            narrower = min(own.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
            if torch.equal(own.to(narrower), tensor.to(narrower)):
                return True
        return False

    def _refuse_rescaled_base(self, trained_on: str) -> None:
        """AWQ scales each channel up in one layer and down in the one before, and stores no such scale."""
        base = self.base.checkpoint
        if not base.quantization or os.path.realpath(trained_on) == os.path.realpath(base.path):
            return
        # Some tools record the algorithm only in the name.
        is_awq = "awq" in f"{base.algorithm} {short_name(str(base.path))}".lower()
        if is_awq and base.algorithm != "autoround" and "awq" not in short_name(trained_on):
            raise LoadError(
                f"it was trained on {trained_on}, but AWQ has rescaled the channels of this base, so its "
                "answers would change. Serve a GPTQ base, or the original with --quantization. "
                "If it was trained on this very base, name that in its base_model_name_or_path"
            )

    def _refuse_added_tokens(self, folder: Path) -> None:
        """Its prompts would be tokenised otherwise than in training. A new padding token is never in one."""

        def read(name: str) -> dict[str, Any]:
            return json_object(name, path.read_bytes()) if (path := folder / name).is_file() else {}

        def text_of(token: Any) -> str:
            return str(token.get("content") if isinstance(token, dict) else token)

        listed = read("tokenizer.json").get("added_tokens")
        added = set(map(text_of, [*(listed if isinstance(listed, list) else ()), *read("added_tokens.json")]))
        added.discard(text_of(read("tokenizer_config.json").get("pad_token")))
        if added and (new := sorted(added - self.base.tokenizer.vocabulary().keys())):
            raise LoadError(f"its tokenizer adds tokens that the base lacks, such as {new[0]!r}; {MERGE}")


def adapted_source(base: Source, folder: Path, settings: EngineSettings) -> Source:
    """For an adapter that is served as the model. Trainers save the tokenizer and template that they used."""
    if any((folder / file).is_file() for file in VOCABULARIES):
        tokenizer = ChatTokenizer(folder, settings.chat_template, None, settings.trust_remote_code)
        if tokenizer.chat_template or not base.tokenizer.chat_template:
            return replace(base, tokenizer=tokenizer)
    return base


def _refuse_options(config: dict[str, Any]) -> None:
    def refusal(option: str, meaning: str = "") -> LoadError:
        value = f"{config[option]!r:.60}" + (f" ({meaning})" if meaning else "")
        return LoadError(f"its config sets {option} to {value}, which Upwell does not support; {MERGE}")

    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        raise refusal("peft_type")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise LoadError(f"its task_type is {config['task_type']!r:.60}, and only CAUSAL_LM generates text")
    if config.get("init_lora_weights") not in PLAIN_STARTS:
        raise refusal("init_lora_weights", "a start that changes the base")
    for option, value in config.items():
        if value and (option in UNSUPPORTED or (VARIANT.fullmatch(option) and option not in HARMLESS)):
            raise refusal(option, UNSUPPORTED.get(option, ""))


def _setting(config: dict[str, Any], module: str, option: str, pattern: str) -> float:
    """As PEFT finds it: the first pattern that matches the end of the module's name, or else the option."""
    name, value = module.removeprefix("base_model.model."), config.get(option, 8)
    patterns = json_object(f"{pattern}_pattern", config.get(f"{pattern}_pattern") or {})
    try:
        value = next((patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), value)
    except re.error as error:
        raise InvalidArgument(f"{pattern}_pattern has a key that is no regular expression: {error}") from None
    return float(number(-1e9, 1e9)(option, value))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Copies, since an operator may write the next version over the file."""
    try:
        if path.suffix == ".bin":
            return {
                str(key): each.detach() for key, each in torch.load(path, "cpu", weights_only=True).items()
            }
        # `safe_open` would leak a little for each tensor, at every reload.
        return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
    except Exception as error:  # Unpickling raises many kinds.
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise LoadError(f"{path} is cut short or damaged: {reason}") from None

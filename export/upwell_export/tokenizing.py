"""How texts become a checkpoint's tokens: its tokenizer, its prompts and its chat template."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import tokenizers
import transformers

from upwell_export.errors import ExportError
from upwell_export.kinds import find_file
from upwell_export.sentence_config import SentenceConfig

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
TEXT, PAIR = ["text"], ["query", "document"]
DEFAULT = ""  # The prompt's name in a request that names none.
MARKS = ("\ue000", "\ue001")  # Stand for the texts. They are of private use, so no template holds them.


@dataclass
class Prompt:
    """Stored in `upwell.json`, field for field."""

    parts: list[str]  # What comes before, between and after the texts.
    unpooled: int = 0  # How many of the first tokens pooling leaves out.
    ending: list[int] = field(default_factory=list)  # Tokens that end even a truncated row.


@dataclass
class Format:
    """How one row of an ensemble's inputs is tokenized. Stored in `upwell.json`, field for field."""

    inputs: list[str]
    prompts: dict[str, Prompt]
    templated: bool = False  # The row is one string, which spells its own special tokens.
    strip: bool = False
    type_ids: bool = True


def load_tokenizer(sentence: SentenceConfig, limit: int | None) -> Any:
    """transformers' tokenizer, whose backend truncates at the checkpoint's own length and never pads."""
    # Without any of these, transformers makes up a tokenizer that knows no words.
    if not any(find_file(sentence.model, sentence.folder, name) for name in TOKENIZER_FILES):
        return None
    loaded = transformers.AutoTokenizer.from_pretrained(
        sentence.model, subfolder=sentence.folder, trust_remote_code=False
    )
    if not hasattr(loaded, "backend_tokenizer"):
        return None
    # A tokenizer with no limit reports an enormous one.
    loaded.model_max_length = min(sentence.max_length or loaded.model_max_length, limit or 2**16)
    if sentence.settings.get("do_lower_case"):
        backend = loaded.backend_tokenizer
        steps = [tokenizers.normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    return loaded


def backend_of(loaded: Any) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(loaded.model_max_length, direction=loaded.truncation_side)
    return tokenizer


def named_prompts(sentence: SentenceConfig) -> dict[str, str]:
    """Empty for a checkpoint that has none. sentence-transformers always knows these two names."""
    own = {name: text or "" for name, text in (sentence.library.get("prompts") or {}).items()}
    return {"query": "", "document": ""} | own if any(own.values()) else {}


def read_format(sentence: SentenceConfig, loaded: Any, inputs: list[str], include_prompt: bool) -> Format:
    texts = named_prompts(sentence)
    default = sentence.library.get("default_prompt_name") or ""
    if texts and default and default not in texts:
        raise ExportError(f"{sentence.model} has no prompt called {default}, which it names as its default.")
    texts[DEFAULT] = texts.get(default, "")
    # A checkpoint that lists no modules gets sentence-transformers' defaults, which use any chat template.
    modalities = sentence.settings.get("modality_config") or {}
    if loaded.chat_template if sentence.modules is None else "message" in modalities:
        template = _Template(sentence, loaded, inputs, modalities.get("message", {}).get("format"))
        prompts = {name: template.prompt(text) for name, text in texts.items()}
        return Format(inputs, prompts, templated=True, strip=template.strips, type_ids=False)
    prompts = {}
    for name, text in texts.items():
        ids = loaded(text, truncation=True).input_ids if text and not include_prompt else []
        unpooled = len(ids) - (bool(ids) and ids[-1] in loaded.all_special_ids)
        prompts[name] = Prompt([text, *[""] * len(inputs)], unpooled)
    return Format(inputs, prompts, type_ids="token_type_ids" in loaded.model_input_names)


class _Template:
    """Reads a chat template's fixed parts off what it renders, so that serving needs no templates."""

    def __init__(self, sentence: SentenceConfig, loaded: Any, inputs: list[str], form: str | None) -> None:
        self._model, self._loaded = sentence.model, loaded
        self._roles = ["user"] if inputs == TEXT else inputs
        self._options = dict(sentence.processing("chat_template"))
        self._keeps_ending = self._options.pop("restore_suffix", True)
        signs = ("content[0]", ".type", "'type'", '"type"', "message.content[")
        self._is_structured = form == "structured" or (
            form is None and any(sign in loaded.chat_template for sign in signs)
        )
        self.strips = " \t\ue000" not in self._render("", [" \t\ue000"] * len(inputs))

    def prompt(self, text: str) -> Prompt:
        count = len(self._roles)
        parts = [self._render(text, MARKS[:count])]
        for mark in MARKS[:count]:
            parts[-1:] = parts[-1].split(mark)
        sample = " Two\n\nLines é "
        if len(parts) != count + 1 or self._render(text, [sample] * count) != (
            sample.strip() if self.strips else sample
        ).join(parts):
            raise ExportError(
                f"The chat template of {self._model} does not write each of the messages "
                f"{' and '.join(self._roles)} once and as it is, so it cannot be exported."
            )
        endings = [
            self._loaded.encode(self._render(text, [filler] * count), add_special_tokens=False)[::-1]
            for filler in ("0", "1 2 3 4")
        ]
        shared = [token for token, _ in takewhile(lambda two: two[0] == two[1], zip(*endings, strict=False))]
        return Prompt(parts, ending=shared[::-1] if self._keeps_ending else [])

    def _render(self, prompt: str, texts: Any) -> str:
        said = [*([("system", prompt)] if prompt else []), *zip(self._roles, texts, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._is_structured else text}
            for role, text in said
        ]
        try:
            return self._loaded.apply_chat_template(messages, tokenize=False, **self._options)
        except Exception as error:  # A template raises what it likes.
            roles = " and ".join(self._roles)
            raise ExportError(f"The chat template of {self._model} fails on {roles}: {error}") from error

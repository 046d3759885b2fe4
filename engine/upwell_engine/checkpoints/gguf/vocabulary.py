"""Rebuilds the tokenizer that a GGUF file describes.

transformers' converter ignores `tokenizer.ggml.pre`, so it would split most models' text wrongly.
"""

import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from upwell_engine.checkpoints.gguf.header import Header
from upwell_engine.errors import LoadError

KEY, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file has room for few end tokens, and many list only one. llama.cpp knows these by their spelling.
END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|eot|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
}
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Special at home, but not in every file. Gemma 4's are made plain so that llama.cpp prints them.
GEMMA_MARKS = {
    *("<start_of_turn>", "<|channel>", "<channel|>"),
    *("<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
}


class Splitter(NamedTuple):
    """How text is cut up ahead of byte-level BPE."""

    pattern: str | None = None
    """None is GPT-2's."""
    digits_first: bool = False
    composes: bool = False
    whole_words: bool = False
    """A piece that is a token is not merged from its bytes. These vocabularies also start a text with BOS."""


_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _SUFFIX + "|" + _LEAD + r"\p{L}+|"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = Splitter(_WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES, whole_words=True)
_QWEN2 = Splitter(_WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES, composes=True)
_QWEN35 = _SUFFIX + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_GPT4O = _CASED_WORDS.replace("|", f"{_SUFFIX}?|") + r"\p{N}{1,3}" + _SIGNS + r"[\r\n/]*" + _SPACES
SPLITTERS = {
    "gpt-2": Splitter(),
    "gpt-4o": Splitter(_GPT4O),
    "olmo": Splitter(composes=True),
    "qwen35": Splitter(_QWEN35, composes=True),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Splitter(digits_first=True)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _LLAMA3._replace(whole_words=False)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "tekken": Splitter(_CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES, whole_words=True),
}


def end_tokens(header: Header) -> frozenset[int]:
    listed = {header.get(f"{KEY}{role}_token_id", int, None) for role in END_ROLES} - {None}
    ends = {
        token: index
        for index, (token, kind) in enumerate(_typed_tokens(header))
        if token in END_SPELLINGS and kind == TokenType.CONTROL
    }
    # In gpt-oss's format, <|end|> ends a message, and a reply has several.
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)
    return frozenset([*listed, *ends.values()])


def read_tokenizer(header: Header) -> Any:
    """As transformers would give it for the model's folder."""
    try:
        return _tokenizer(header)
    except LoadError:
        raise
    except Exception as error:  # tokenizers raises plain exceptions.
        raise LoadError(f"cannot load the tokenizer in {header.path}: {error}") from None


def _typed_tokens(header: Header) -> list[tuple[str, int]]:
    tokens = header.get(KEY + "tokens", list)
    types = header.get(KEY + "token_type", list, [TokenType.NORMAL] * len(tokens))
    if not all(isinstance(token, str) for token in tokens):
        raise LoadError(f"{KEY}tokens in {header.path} must be strings")
    if len(types) != len(tokens):
        raise LoadError(f"{header.path} has {len(tokens)} tokens and {len(types)} token types")
    # Older converters typed these wrongly. A plain </s> is HTML's, though, as in Qwen's and Gemma's.
    marks = END_SPELLINGS.union(GEMMA_MARKS) - {"</s>"}
    return [
        (token, TokenType.CONTROL if token in marks else kind)
        for token, kind in zip(tokens, types, strict=True)
    ]


def _tokenizer(header: Header) -> Any:
    typed = _typed_tokens(header)
    named = {
        f"{role}_token": typed[index][0]
        for role in ("bos", "eos")
        if 0 <= (index := header.get(f"{KEY}{role}_token_id", int, -1)) < len(typed)
    }
    while typed[-1][1] == TokenType.UNUSED:  # They only pad the list to the embedding's size.
        typed.pop()
    ids = {token: index for index, (token, _) in reversed(list(enumerate(typed)))}
    kind = header.get(KEY + "model", str)
    if kind == "gpt2":
        splitter = _splitter(header)
        backend, starts_with_bos = _byte_level(header, ids, splitter), splitter.whole_words
    elif kind in ("llama", "gemma4"):
        backend, starts_with_bos = _sentencepiece(header, ids, typed), True
    else:
        raise LoadError(
            f"{header.path} has a tokenizer of the kind {kind}; Upwell reads gpt2, llama and gemma4"
        )
    # Phi-3's marks swallow the whitespace after them. No key says so, and llama.cpp goes by the name.
    strips = re.search("phi-?3", header.get("general.name", str, "").lower()) is not None
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=each in SPECIAL_TYPES,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, each in typed
            if each in (*SPECIAL_TYPES, TokenType.USER_DEFINED)
        ]
    )
    marks = {
        role: {"id": role, "ids": [ids[token]], "tokens": [token]}
        for role, default in {"bos": starts_with_bos, "eos": False}.items()
        if header.get(f"{KEY}add_{role}_token", bool, default) and (token := named.get(f"{role}_token"))
    }
    single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in marks]
    template = processors.TemplateProcessing(single, special_tokens=list(marks.values()))
    templates = _templates(header, named["bos_token"] if "bos" in marks else None)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=templates, **named)
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def _templates(header: Header, bos: str | None) -> str | dict[str, str] | None:
    """llama.cpp starts a chat with `bos`, whether or not the template writes it."""
    default, for_tools = (
        "{{ bos_token }}" + each if each and bos and "bos_token" not in each and bos not in each else each
        for each in (header.get(TEMPLATE, str, None), header.get(f"{TEMPLATE}.tool_use", str, None))
    )
    return {"default": default, "tool_use": for_tools} if default and for_tools else default


def _splitter(header: Header) -> Splitter:
    is_gpt2 = header.get("general.architecture", str) == "gpt2"
    name = header.get(KEY + "pre", str, "gpt-2" if is_gpt2 else "nothing")
    if name not in SPLITTERS:
        raise LoadError(
            f"{header.path} sets {KEY}pre to {name}, so Upwell cannot tell how its text is split; "
            f"the supported values are {', '.join(SPLITTERS)}"
        )
    return SPLITTERS[name]


def _listed_merges(header: Header) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in header.get(KEY + "merges", list)]


def _byte_level(header: Header, ids: dict[str, int], splitter: Splitter) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, _listed_merges(header), ignore_merges=splitter.whole_words))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitter.digits_first else []
    if splitter.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitter.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitter.pattern))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitter.composes:
        backend.normalizer = normalizers.NFC()
    return backend


def _scored_merges(header: Header, ids: dict[str, int], typed: list[tuple[str, int]]) -> list[Any]:
    """SentencePiece joins the neighbours that make the piece with the best score. That is BPE."""
    scores = header.get(KEY + "scores", list, [0.0] * len(typed))
    pieces = [token for token, kind in typed if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _sentencepiece(header: Header, ids: dict[str, int], typed: list[tuple[str, int]]) -> Tokenizer:
    is_scored = header.get(KEY + "model", str) == "llama"
    merges = _scored_merges(header, ids, typed) if is_scored else _listed_merges(header)
    unknown = next((token for token, kind in typed if kind == TokenType.UNKNOWN), None)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", "▁")]
    after: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get(KEY + "add_space_prefix", bool, is_scored):
        before.insert(0, normalizers.Prepend("▁"))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend

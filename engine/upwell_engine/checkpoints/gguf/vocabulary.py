"""Rebuilds the tokenizer that a GGUF file describes.

transformers' converter ignores `tokenizer.ggml.pre`, so it would split most models' text wrongly.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from upwell_engine.checkpoints.gguf.header import Header
from upwell_engine.errors import LoadError

KEY, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file has room for few end tokens, and many list only one. llama.cpp knows these by their spelling.
END_SPELLINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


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
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+|"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = Splitter(_WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES, whole_words=True)
_QWEN2 = Splitter(_WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES, composes=True)
SPLITTERS = {
    "gpt-2": Splitter(),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Splitter(digits_first=True)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _LLAMA3._replace(whole_words=False)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "tekken": Splitter(_CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES, whole_words=True),
}


def end_tokens(header: Header) -> frozenset[int]:
    listed = {header.get(f"{KEY}{role}_token_id", int, None) for role in ("eos", "eot", "eom")} - {None}
    spelled = (
        index
        for index, (token, kind) in enumerate(_typed_tokens(header))
        if kind == TokenType.CONTROL and token in END_SPELLINGS
    )
    return frozenset([*listed, *spelled])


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
    if len(types) != len(tokens):
        raise LoadError(f"{header.path} has {len(tokens)} tokens and {len(types)} token types")
    return list(zip(tokens, types, strict=True))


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
    elif kind == "llama":
        backend, starts_with_bos = _sentencepiece(header, ids, typed), True
    else:
        raise LoadError(f"{header.path} has a tokenizer of the kind {kind}; Upwell reads gpt2 and llama")
    backend.add_tokens(
        [
            AddedToken(token, special=each in SPECIAL_TYPES, normalized=False)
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
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_templates(header), **named)
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def _templates(header: Header) -> str | dict[str, str] | None:
    default = header.get(TEMPLATE, str, None)
    for_tools = header.get(f"{TEMPLATE}.tool_use", str, None)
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


def _byte_level(header: Header, ids: dict[str, int], splitter: Splitter) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in header.get(KEY + "merges", list)]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter.whole_words))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitter.digits_first else []
    if splitter.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitter.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitter.pattern))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitter.composes:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(header: Header, ids: dict[str, int], typed: list[tuple[str, int]]) -> Tokenizer:
    """SentencePiece joins the neighbours that make the piece with the best score. That is BPE."""
    scores = header.get(KEY + "scores", list, [0.0] * len(typed))
    pieces = [token for token, kind in typed if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = next((token for token, kind in typed if kind == TokenType.UNKNOWN), None)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", "▁")]
    after: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get(KEY + "add_space_prefix", bool, True):
        before.insert(0, normalizers.Prepend("▁"))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend

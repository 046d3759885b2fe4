"""A real checkpoint that answers from a script, at any temperature.

Its layer does nothing, and its embedding and head lead from each token of a reply to the next. So each
piece of a reply is a token of its own. The template ends the prompt with the first token of the chain.
"""

import json
import re

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import EOS, SPECIAL_TOKENS

QWEN_LIKE = """\
{% if tools %}{{ '<|start|>tools\n' + (tools | tojson) + '<|end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}{{ '<|end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"""
_CUE = """
{%- if add_generation_prompt %}{% set found = namespace(token='') %}
{%- set said = messages[-1].content + (' /no_think' if enable_thinking is false else '') %}
{%- for cue, token in CUES if not found.token and cue in said %}{% set found.token = token %}
{%- endfor %}{{ found.token }}{% endif %}"""
_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def tool_call(name, /, **arguments):
    """As Hermes and Qwen write one."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def write_reciter(folder, replies, *, template=QWEN_LIKE, special=(), context=16384):
    """`replies` maps cues to texts. It says the first whose cue is in the last message, so "" is the default.

    With thinking turned off, that message ends in /no_think.
    `special` are more special tokens. They keep their one id, so a reply may hold each only once, and
    all replies go on from it as the last one does. Returns the folder as a string.
    """
    vocabulary = {piece: index for index, piece in enumerate([*SPECIAL_TOKENS, *_ALPHABET, *special])}
    cues = {cue: f"<|cue{index}|>" for index, cue in enumerate(replies)}
    cut = re.compile("|".join([*map(re.escape, special), r"\w+", r"(?s:.)"]))
    follows = {}
    for cue, reply in replies.items():
        last = vocabulary[cues[cue]] = len(vocabulary)
        for piece in cut.findall(reply):
            if piece not in special:
                # A vocabulary's keys must differ, and the decoder drops what makes them so.
                ((spelled, _),) = _BYTE_LEVEL.pre_tokenize_str(piece)
                piece = f"{spelled}\u2603{len(vocabulary)}\u2603"
            follows[last] = last = vocabulary.setdefault(piece, len(vocabulary))
        follows[last] = EOS
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = _BYTE_LEVEL
    backend.decoder = decoders.Sequence(
        [decoders.Replace(Regex("\u2603[0-9]+\u2603"), ""), decoders.ByteLevel()]
    )
    pad, bos, eos = SPECIAL_TOKENS
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        extra_special_tokens=[*special, *cues.values()],
        chat_template=template + _CUE.replace("CUES", json.dumps([*cues.items()], ensure_ascii=False)),
    )
    tokenizer.save_pretrained(folder)
    _chain_model(len(vocabulary), follows, context).save_pretrained(folder)
    return str(folder)


def _chain_model(size, follows, context):
    shape = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": context}
    ids = {"vocab_size": size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **heads, **ids))
    # Random signs are close enough to orthogonal.
    codes = torch.randint(2, (size, 128), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    embedding = codes[[follows.get(token, EOS) for token in range(size)]]
    with torch.no_grad():
        for parameter in model.model.layers.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.copy_(embedding)
        model.lm_head.weight.copy_(codes)
    return model

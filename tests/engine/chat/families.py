"""Short templates that write a reply as each family's own does, and ways to drive a parser and a grammar."""

import functools
import json

import numpy as np

from tests.support.checkpoints import EOS, byte_tokenizer
from upwell_engine.chat.messages import Chat
from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.generation.generation import write_token
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.request import Completion, Delta, Request, SamplingParams
from upwell_engine.sampling.grammar import Grammar
from upwell_engine.scheduler.sequence import Sequence


def template(call, *, think="", first="", last="", prompt="", text="m.content", before=""):
    """Each argument is a Jinja expression but `call`, which is the body of a loop over `c`, and `before`."""
    return (
        before + "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{{{{ {think or repr('')} }}}}{{% endif %}}{{{{ {text} }}}}"
        f"{{% if m.tool_calls %}}{{{{ {first or repr('')} }}}}"
        f"{{% for call in m.tool_calls %}}{{% set c = call.function %}}{call}{{% endfor %}}"
        f"{{{{ {last or repr('')} }}}}{{% endif %}}<|end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant:{{{{ {prompt or repr('')} }}}}{{% endif %}}"
    )


THINK = r"'<think>\n' + m.reasoning_content + '\n</think>\n\n'"
BREAK = r"{{ '\n' if m.content or not loop.first }}"
NINE = "{{ raise_exception('ids have nine characters') if call.id | length != 9 }}"
GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>'
    "{% elif x is mapping %}{{ '{' }}"
    "{% for k in x %}{{ k }}:{{ v(x[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is iterable %}[{% for i in x %}{{ v(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
DEEPSEEK = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
]
BEGIN_ALL, BEGIN, SEP, END, END_ALL = DEEPSEEK
DSML = "｜DSML｜"

FAMILIES = {
    "hermes": (
        template(
            BREAK + r"""{{ '<tool_call>\n{"name": "' + c.name + '", "arguments": ' }}"""
            r"{{ c.arguments | tojson }}{{ '}\n</tool_call>' }}",
            think=THINK,
        ),
        [],
    ),
    "qwen3.5": (
        template(
            BREAK + r"{{ '<tool_call>\n<function=' + c.name + '>\n' }}{% for k, x in c.arguments | items %}"
            r"{{ '<parameter=' + k + '>\n' }}{{ x | tojson if x is iterable and x is not string else x }}"
            r"{{ '\n</parameter>\n' }}{% endfor %}{{ '</function>\n</tool_call>' }}",
            think=THINK,
            prompt=r"'<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n'",
        ),
        [],
    ),
    "llama3": (
        template(
            "{{ raise_exception('one call at a time') if not loop.first }}"
            """{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}"""
        ),
        ["<|python_tag|>"],
    ),
    "mistral-old": (
        template(
            NINE + """{{ (c | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ ', ' if not loop.last }}""",
            first="'[TOOL_CALLS]['",
            last="']'",
        ),
        ["[TOOL_CALLS]"],
    ),
    "mistral-args": (
        template(
            NINE + "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]{{ c.arguments | tojson }}",
            think="'[THINK]' + m.reasoning_content + '[/THINK]'",
        ),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "gemma4": (
        template(
            "<|tool_call>call:{{ c.name }}{{ v(c.arguments) }}<tool_call|>",
            think=r"'<|channel>thought\n' + m.reasoning_content + '\n<channel|>'",
            before=GEMMA_VALUE,
        ),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "gpt-oss": (
        template(
            "{% if loop.first %} to=functions.{{ c.name }}<|channel|>commentary json<|message|>"
            "{{ c.arguments | tojson }}<|call|>{% endif %}",
            think="'<|channel|>analysis<|message|>' + m.thinking + '<|end|><|start|>assistant'",
            text="'<|channel|>final<|message|>' * (m.role == 'assistant' and m.content != '') + m.content",
        ).replace("<|end|>{% endfor %}", "<|return|>{% endfor %}"),
        ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"],
    ),
    "deepseek-v3": (
        template(
            rf"{{{{ '\n' if not loop.first }}}}{BEGIN}function{SEP}"
            r"{{ c.name + '\n```json\n' + c.arguments + '\n```' }}" + END,
            think=THINK,
            first=repr(BEGIN_ALL),
            last=repr(END_ALL),
        ),
        DEEPSEEK,
    ),
    "deepseek-v3.2": (
        template(
            f'<{DSML}invoke name="{{{{ c.name }}}}">\n{{% for k, x in c.arguments | items %}}'
            f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ x is string | tojson }}}}">'
            f"{{{{ x if x is string else x | tojson }}}}</{DSML}parameter>\n{{% endfor %}}</{DSML}invoke>\n",
            think=THINK,
            first=rf"'\n\n<{DSML}function_calls>\n'",
            last=repr(f"</{DSML}function_calls>"),
        ),
        [DSML],
    ),
}
HELLO = [{"role": "user", "content": "Hello"}]


class Model:
    """All of an engine that reads and constrains a reply, with a token for each byte."""

    def __init__(self, chat_template, special=(), ends=("<|end|>",), response_template=None, added=()):
        loaded = byte_tokenizer()
        loaded.add_tokens([*added])
        loaded.add_special_tokens({"extra_special_tokens": [*special]})
        loaded.response_template = response_template
        self.tokenizer = ChatTokenizer(None, chat_template, loaded)
        self.tokenizer.eos_token_ids = {self.encode(end)[0] for end in ends}
        self.size, self.end = len(loaded), self.encode(ends[0])[0]
        eos = frozenset(self.tokenizer.eos_token_ids)
        self.processor = RequestProcessor(self.tokenizer, self.size, eos, 1 << 17, "max_model_len")

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def job(self, tools=(), tool_choice="auto", *, messages=HELLO, params=(), **options):
        chat = Chat(messages, [*tools], tool_choice, **options)
        return self.processor.prepare(
            Request("r", chat, SamplingParams(**{"max_tokens": None} | dict(params)))
        )

    def prompt(self, messages, tools=(), **options):
        return self.tokenizer.decode(self.job(tools, messages=messages, **options).prompt, False)

    def written(self, reply, tools):
        """The tokens that the template would have the model write for an assistant's message."""
        prompt = self.prompt(HELLO, tools)
        tokens = self.encode(
            self.prompt([*HELLO, reply], tools, add_generation_prompt=False).removeprefix(prompt)
        )
        ends = [index for index, token in enumerate(tokens) if token in self.tokenizer.eos_token_ids]
        return tokens[: ends[0] + 1]


@functools.cache
def family(name):
    return Model(*FAMILIES[name], ends=("<|return|>", "<|call|>") if name == "gpt-oss" else ("<|end|>",))


def read(job, tokens):
    """As the engine reads them, one step each."""
    stream, whole = job.text_stream(), Completion()
    for count, token in enumerate(tokens, 1):
        write_token(job, stream, delta := Delta("r", 0, "", []), token, count)
        delta.events, delta.finish_reason = stream.take_events(delta.finish_reason)
        whole.add(delta)
        if delta.finish_reason:
            break
    return whole


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def masks(grammar, tokens, drafts=()):
    """The tokens that may follow `tokens`, and then each longer run of the drafts."""
    sequence = Sequence(tokens, 1 << 20, 0, None)
    sequence.drafts = [*drafts]
    rows = [(sequence, len(tokens) + count, 0, grammar) for count in range(len(drafts) + 1)]
    Grammar.write_masks(rows, allowed := np.zeros((len(rows), grammar.mask_bytes), np.uint8))
    return [np.flatnonzero(np.unpackbits(row, bitorder="little")).tolist() for row in allowed]


def allows(job, tokens):
    grammar, so_far = job.grammar.copy(), []
    for token in tokens:
        if token not in masks(grammar, so_far)[0]:
            return False
        so_far.append(token)
        grammar.check(so_far, 0, len(so_far))
    return True


def wander(model, job, rng, start=(), most=2000):
    """Draws any tokens that the grammar allows, with a leaning to what ends things. None if it never ends."""
    grammar, tokens = job.grammar.copy(), [*start]
    liked = {*model.encode('"]}'), *range(EOS + 257, model.size), model.end}
    while len(tokens) < most and not job.stop_ids.intersection(tokens[-1:]):
        allowed = [token for token in masks(grammar, tokens)[0] if token < model.size]
        tokens.append(rng.choices(allowed, [4 if token in liked else 1 for token in allowed])[0])
        grammar.check(tokens, 0, len(tokens))
    return tokens if len(tokens) < most else None


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": [*required]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def calling(*calls, content="", reasoning=None):
    made = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": made}

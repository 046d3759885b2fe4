"""What the grammar of tool calls costs, and what it gains, on the offline `LLM`.

    python benchmarks/tool_calls.py speed
    python benchmarks/tool_calls.py validity --model HuggingFaceTB/SmolLM2-360M-Instruct

`speed` runs the `eight` workload's streams on the same prompts, writing plain text and then a call.
`validity` sends 50 requests under `auto`, and checks each call that the model opens against its schema.
"""

import argparse
import json
import time
from functools import partial
from typing import Any

import jsonschema
from decoding import PEOPLE, compare

from upwell_engine import LLM, SamplingParams
from upwell_engine.chat.messages import Chat, Tool, ToolCall
from upwell_engine.settings import DEFAULT_MODEL
from upwell_server.bench.workloads import SAMPLING, WORKLOADS

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
DATE = TEXT | {"format": "date"}


def tool(name: str, optional: tuple[str, ...] = (), /, **properties: Any) -> Tool:
    required = [key for key in properties if key not in optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def listing(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


# Too long to finish, so that both sides generate the same number of tokens.
LONG_CALLS = {
    "records": tool("add_people", people=PEOPLE),
    "string": tool("save", text=TEXT | {"minLength": 4000}),
}
SYSTEM = "You cannot answer from memory. Always answer by calling a function, between <tool_call> tags."
# Each pair of tools is offered with ten requests: two wordings for each of five subjects.
REQUESTS = [
    (
        [tool("get_weather", ("unit",), city=TEXT, unit={"enum": ["C", "F"]}), tool("get_time", city=TEXT)],
        ["How warm is it in {}, in Fahrenheit?", "What time is it in {}?"],
        ["Oslo", "Lima", "São Paulo", "Cairo", "New York"],
    ),
    (
        [tool("multiply", a=WHOLE, b=WHOLE), tool("average", numbers=listing({"type": "number"}))],
        ["Multiply {}.", "What is the mean of {}?"],
        ["12 and 7", "three and nine", "-4 and 250", "1,000 and 3", "18 and 18"],
    ),
    (
        [
            tool("add_event", title=TEXT, date=DATE),
            tool("book_table", date=DATE, guests=WHOLE, outside={"type": "boolean"}),
        ],
        ["Put the dentist in my calendar for {}.", "Book a table for four on the terrace for {}."],
        ["3 May 2027", "2027-01-15", "Christmas Eve 2027", "July 4th, 2028", "the first of March 2027"],
    ),
    (
        [tool("write_file", path=TEXT, content=TEXT), tool("search", ("limit",), pattern=TEXT, limit=WHOLE)],
        ["Save the line {} in notes.txt.", "Find the first five places where the code says {}."],
        ['print("hi")', "TODO: fix", "a\\b", "import os", "{'key': 1}"],
    ),
    (
        [
            tool("order", items=listing(tool("", name=TEXT, count=WHOLE)["function"]["parameters"])),
            tool("send_email", to=listing(TEXT | {"format": "email"}), subject=TEXT),
        ],
        ["Order {}.", "Email shop@example.com to ask for {}."],
        ["two teas", "a lamp and 3 bulbs", "a dozen eggs", "5 pens and 5 pads", "one bicycle"],
    ),
]


def tokens_per_second(llm: LLM, offered: Tool, choice: str | None, new_tokens: int, seed: int) -> float:
    # The numbers come first, and differ between the sides, so that no run finds its prompt cached.
    tasks = [f"Task {seed}.{stream}.{int(choice is None)}" for stream in range(WORKLOADS["eight"].clients)]
    asked = {"role": "user", "content": "Write down the people of a small town."}
    chats = [Chat([{"role": "system", "content": task}, asked], [offered], choice) for task in tasks]
    params = SamplingParams(max_tokens=new_tokens, **SAMPLING | {"ignore_eos": choice is None})
    started = time.perf_counter()
    results = llm.generate(chats, params, use_tqdm=False)
    return sum(len(each.outputs[0].token_ids) for each in results) / (time.perf_counter() - started)


def speed(llm: LLM, arguments: argparse.Namespace) -> None:
    for label, offered in LONG_CALLS.items():
        tokens_per_second(llm, offered, "required", 1, -1)  # Indexes the vocabulary and compiles, once.
        new_tokens = arguments.new_tokens or WORKLOADS["eight"].new_tokens
        sides = (
            partial(tokens_per_second, llm, offered, choice, new_tokens) for choice in (None, "required")
        )
        compare(label, *sides, arguments.runs)


def is_valid(call: ToolCall, tools: list[Tool]) -> bool:
    (schema,) = (each["function"]["parameters"] for each in tools if each["function"]["name"] == call.name)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return validator.is_valid(json.loads(call.arguments))
    except ValueError:
        return False


def validity(llm: LLM, arguments: argparse.Namespace) -> None:
    system = {"role": "system", "content": SYSTEM}
    chats = [
        Chat([system, {"role": "user", "content": wording.format(subject)}], tools, "auto")
        for tools, wordings, subjects in REQUESTS
        for wording in wordings
        for subject in subjects
    ][: arguments.requests]
    tokenizer = llm._engine.tokenizer
    # `ignore_eos` turns the grammar off, and the same end tokens still end the reply.
    free = {"ignore_eos": True, "stop_token_ids": llm._engine.info.eos_token_ids}
    for label, options in (("without the grammar", free), ("with the grammar", {})):
        params = SamplingParams(max_tokens=arguments.new_tokens or 96, temperature=0, **options)
        attempted = valid = cut = 0
        for chat, result in zip(chats, llm.generate(chats, params, use_tqdm=False), strict=True):
            (reply,) = result.outputs
            written = tokenizer.decode(reply.token_ids, skip_special_tokens=False)
            triggers = tokenizer.prompts.format.calls.triggers([each["name"] for each in chat.functions])
            opened = max(len(reply.tool_calls), sum(map(written.count, set(triggers))))
            right = sum(is_valid(call, chat.tools) for call in reply.tool_calls)
            attempted, valid = attempted + opened, valid + right
            cut += right < opened and reply.finish_reason == "length"
        print(
            f"{label:20} {valid} of {attempted} attempted calls are valid ({valid / max(1, attempted):.0%}), "
            f"in {len(chats)} replies; {cut} replies with an invalid one ran into max_tokens",
            flush=True,
        )


def main() -> None:
    benchmarks = {each.__name__: each for each in (speed, validity)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--new-tokens", type=int)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](LLM(arguments.model, quantization=arguments.quantization), arguments)


if __name__ == "__main__":
    main()

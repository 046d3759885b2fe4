"""/v1/completions."""

import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from starlette.responses import Response

from upwell_client import Choice, Completion, Logprob
from upwell_client.results import Position
from upwell_server.gateway import fields
from upwell_server.gateway.dialects import OPENAI, Json
from upwell_server.gateway.errors import invalid
from upwell_server.gateway.fields import JsonObject, Only
from upwell_server.gateway.logprobs import likeliest
from upwell_server.gateway.openai.shared import Envelope, GenerationBody
from upwell_server.gateway.request import GenerationRequest
from upwell_server.gateway.service import Caller, CurrentGateway, Gateway
from upwell_server.gateway.streaming import Frames, Stream, merge

MAX_SEQUENCES = 256
DEFAULT_MAX_TOKENS = 16

TokenIds = Annotated[list[fields.Count], Field(min_length=1, fail_fast=True)]
Several = Field(min_length=1, max_length=MAX_SEQUENCES, fail_fast=True)

router = OPENAI.router()


class CompletionBody(GenerationBody):
    prompt: (
        fields.Text | TokenIds | Annotated[list[fields.Text], Several] | Annotated[list[TokenIds], Several]
    )
    max_tokens: fields.Count | None = None
    echo: bool | None = None
    logprobs: fields.LogprobCount | None = None
    best_of: fields.ChoiceCount | None = None
    suffix: Annotated[Any, Only("")] = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class Echo(NamedTuple):
    text: str
    first_token: str
    """The engine scores, and so spells, every token but the first."""


@router.post("/v1/completions", responses=OPENAI.may_stream)
async def completion(body: CompletionBody, gateway: CurrentGateway, caller: Caller) -> Response:
    prompts, n = body.prompts(), body.n or 1
    if len(prompts) * n > MAX_SEQUENCES:
        raise invalid("n", f"times the number of prompts may be at most {MAX_SEQUENCES}")
    if body.best_of not in (None, 1, n):
        raise invalid("best_of", "is not supported, and may only be 1 or n")
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "must be at least 1, unless echo is true")
    sampling = {"max_tokens": DEFAULT_MAX_TOKENS} | body.sampling() | body.given("max_tokens", "logprobs")
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        sampling["prompt_logprobs"] = body.logprobs or 0
    requests = [
        GenerationRequest(
            model=body.model,
            caller=caller,
            user=body.user,
            prompt=prompt,
            sampling=sampling,
            stream=bool(body.stream),
        )
        for prompt in prompts
    ]
    echoes = [
        await _echo(gateway, each, body.logprobs is not None) if body.echo else None for each in requests
    ]
    model = (await gateway.fleet.describe(body.model))["model"]
    envelope = Envelope(body, model, "cmpl-", "text_completion")
    writers = [PromptWriter(envelope, index * n, body.logprobs, echo) for index, echo in enumerate(echoes)]
    chunks = merge([gateway.generate(request) for request in requests])
    if body.stream:
        return Stream(OPENAI, chunks, _frames(chunks, writers, envelope))
    async with aclosing(chunks):
        choices = [choice async for index, chunk in chunks for choice in writers[index].write(chunk)]
    return Json(envelope.whole(sorted(choices, key=lambda choice: choice["index"])))


async def _echo(gateway: Gateway, request: GenerationRequest, with_tokens: bool) -> Echo:
    backend = await gateway.fleet.pick(request)
    prompt = request.prompt or ""
    text = prompt if isinstance(prompt, str) else await backend.detokenize(prompt)
    if not with_tokens:
        return Echo(text, "")
    ids = await backend.tokenize(prompt) if isinstance(prompt, str) else prompt
    return Echo(text, await backend.detokenize(ids[:1]))


class Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self, start: int) -> None:
        self._offset = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, token: Logprob) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(token.token_bytes))
        return start


class PromptWriter:
    """Words the choices of one prompt."""

    def __init__(self, envelope: Envelope, first_index: int, top: int | None, echo: Echo | None) -> None:
        self._envelope, self._first_index, self._top, self._echo = envelope, first_index, top, echo
        self._offsets: list[Offsets] = []

    def write(self, chunk: Completion) -> list[JsonObject]:
        echo = None
        if not self._offsets:
            echo = self._echo
            self._envelope.prompt_tokens += chunk.num_input_tokens
            self._offsets = [Offsets(len(echo.text) if echo else 0) for _ in chunk.choices]
        self._envelope.completion_tokens += chunk.num_output_tokens
        return [
            {
                "index": self._first_index + choice.index,
                "text": echo.text + choice.text if echo else choice.text,
                "logprobs": None if self._top is None else self._logprobs(chunk, choice, echo),
                "finish_reason": choice.finish_reason,
            }
            for choice in chunk.choices
            if echo or choice.token_ids or choice.text or choice.finish_reason
        ]

    def _logprobs(self, chunk: Completion, choice: Choice, echo: Echo | None) -> JsonObject:
        rows: list[tuple[Any, ...]] = []
        if echo:
            offsets = Offsets(len(echo.first_token.rstrip("\ufffd")))
            rows = [(echo.first_token, None, None, 0)]
            rows += [self._row(position, offsets) for position in chunk.prompt_logprobs or () if position]
        rows += [self._row(position, self._offsets[choice.index]) for position in choice.logprobs or ()]
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[index] for row in rows] for index, name in enumerate(columns)}

    def _row(self, position: Position, offsets: Offsets) -> tuple[Any, ...]:
        token = position[0]
        top = {_spelling(each): each.logprob for each in [*likeliest(position, self._top or 0), token]}
        return _spelling(token), token.logprob, top, offsets.take(token)


def _spelling(token: Logprob) -> str:
    """Parts of a character are spelled as OpenAI does, or they would all share one key."""
    is_whole = token.text.encode() == token.token_bytes
    return token.text if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


async def _frames(
    chunks: AsyncGenerator[tuple[int, Completion], None], writers: list[PromptWriter], envelope: Envelope
) -> Frames:
    async for index, chunk in chunks:
        yield b"".join(map(envelope.event, writers[index].write(chunk)))
    yield envelope.last_events()

"""/v1/completions."""

import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple

import msgspec
from pydantic import Field
from starlette.responses import Response

from upwell_client import Choice, Completion, Logprob
from upwell_client.pacing import paced
from upwell_client.results import Position
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import OPENAI, Json, encode
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import JsonObject, Only, TokenIds
from upwell_server.apis.common.logprobs import likeliest
from upwell_server.apis.common.request import GenerationRequest
from upwell_server.apis.openai.shared import Envelope, GenerationBody
from upwell_server.gateway.fleet.splits import CHARACTERS_PER_TOKEN
from upwell_server.gateway.http.streaming import Frames, Stream, merge
from upwell_server.gateway.service import Caller, CurrentGateway, Gateway

MAX_SEQUENCES = 256
MAX_COPIED_MB = 16
DEFAULT_MAX_TOKENS = 16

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
    length: int
    """In tokens. Roughly, for a text that is not scored."""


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
    if len(prompts) > 1 and len(prompts) * len(encode(sampling)) > MAX_COPIED_MB * 2**20:
        limit = f"the size of the other parameters may be at most {MAX_COPIED_MB} MiB"
        raise invalid("prompt", f"has too many items: their number times {limit}")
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
    info = await gateway.fleet.describe(body.model)
    most = _tokens_per_choice(body, sum(echo.length for echo in echoes if echo), info["max_answer_tokens"])
    for request in requests:
        request.sampling["max_tokens"] = min(sampling["max_tokens"], most)
    envelope = Envelope(body, info["model"], "cmpl-", "text_completion")
    writers = [PromptWriter(envelope, index * n, body.logprobs, echo) for index, echo in enumerate(echoes)]
    chunks = merge([gateway.generate(request) for request in requests])
    if body.stream:
        return Stream(OPENAI, chunks, _frames(chunks, writers, envelope))
    async with aclosing(chunks):
        choices = [choice async for index, chunk in chunks for choice in await writers[index].write(chunk)]
    return Json(envelope.whole(sorted(choices, key=lambda choice: choice["index"])))


def _tokens_per_choice(body: CompletionBody, echoed: int, limit: int) -> int:
    """The engine bounds each prompt's answer. Here they add up, and each choice repeats its prompt."""
    prompts, copies = len(body.prompts()), (body.n or 1) * (1 + (body.logprobs or 0))
    fewest = 0 if body.max_tokens == 0 else body.min_tokens or 1
    if (size := (echoed + prompts * fewest) * copies) > limit:
        raise HttpError(
            400,
            f"the answer would hold at least {size} tokens, counting every prompt, choice, echo and logprob, "
            f"but the limit is {limit} (max_answer_tokens); lower n or logprobs, or send less at once",
        )
    return (limit // copies - echoed) // prompts


async def _echo(gateway: Gateway, request: GenerationRequest, with_tokens: bool) -> Echo:
    backend = await gateway.fleet.pick(request)
    prompt = request.prompt or ""
    text = prompt if isinstance(prompt, str) else await backend.detokenize(prompt)
    if not with_tokens:
        return Echo(text, "", len(text) // CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt))
    ids = await backend.tokenize(prompt) if isinstance(prompt, str) else prompt
    return Echo(text, await backend.detokenize(ids[:1]), len(ids))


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

    async def write(self, chunk: Completion) -> list[JsonObject]:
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
                "logprobs": None if self._top is None else await self._logprobs(chunk, choice, echo),
                "finish_reason": choice.finish_reason,
            }
            for choice in chunk.choices
            if echo or choice.token_ids or choice.text or choice.finish_reason
        ]

    async def _logprobs(self, chunk: Completion, choice: Choice, echo: Echo | None) -> msgspec.Raw:
        rows: list[tuple[Any, ...]] = []
        if echo:
            offsets = Offsets(len(echo.first_token.rstrip("\ufffd")))
            rows = [(echo.first_token, None, None, 0)]
            rows += [self._row(each, offsets) async for each in paced(chunk.prompt_logprobs or ()) if each]
        rows += [self._row(each, self._offsets[choice.index]) async for each in paced(choice.logprobs or ())]
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return msgspec.Raw(encode({name: [row[index] for row in rows] for index, name in enumerate(columns)}))

    def _row(self, position: Position, offsets: Offsets) -> tuple[Any, ...]:
        token = position[0]
        top = {_spelling(each): each.logprob for each in [*likeliest(position, self._top or 0), token]}
        return _spelling(token), token.logprob, msgspec.Raw(encode(top)), offsets.take(token)


def _spelling(token: Logprob) -> str:
    """Parts of a character are spelled as OpenAI does, or they would all share one key."""
    is_whole = token.text.encode() == token.token_bytes
    return token.text if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


async def _frames(
    chunks: AsyncGenerator[tuple[int, Completion], None], writers: list[PromptWriter], envelope: Envelope
) -> Frames:
    async for index, chunk in chunks:
        yield b"".join(map(envelope.event, await writers[index].write(chunk)))
    yield envelope.last_events()

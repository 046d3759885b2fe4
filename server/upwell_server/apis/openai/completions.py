"""/v1/completions."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, NamedTuple

import msgspec
from pydantic import Field

from upwell_client import Choice, Completion, Logprob
from upwell_client.pacing import paced
from upwell_client.results import Position
from upwell_engine.request import SamplingParams
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Events, Stream, encode
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import JsonObject, Only, TokenIds
from upwell_server.apis.common.logprobs import likeliest
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import CHARACTERS_PER_TOKEN, Chunks, Service
from upwell_server.apis.openai.shared import Envelope, GenerationBody

MAX_SEQUENCES = 256
MAX_COPIED_MB = 16
DEFAULT_MAX_TOKENS = 16
SHARE_OF_BATCH = 7 / 8
"""What one body's prompts may hold at once, so that the same key's next request finds a place."""

Merged = AsyncGenerator[tuple[int, Completion], None]
"""Chunks, each with the index of its prompt."""
Several = Field(min_length=1, max_length=MAX_SEQUENCES, fail_fast=True)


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


async def completion(service: Service, body: CompletionBody) -> Any:
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "must be at least 1, unless echo is true")
    sampling = body.options_given() | body.given("max_tokens", "logprobs")
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        sampling["prompt_logprobs"] = body.logprobs or 0
    params = sampling_params(sampling, DEFAULT_MAX_TOKENS)
    prompts, n = body.prompts(), params.n
    if len(prompts) * n > MAX_SEQUENCES:
        raise invalid("n", f"times the number of prompts may be at most {MAX_SEQUENCES}")
    if body.best_of not in (None, 1, n):
        raise invalid("best_of", "is not supported, and may only be 1 or n")
    if len(prompts) > 1 and len(prompts) * len(encode(sampling)) > MAX_COPIED_MB * 2**20:
        limit = f"the size of the other parameters may be at most {MAX_COPIED_MB} MiB"
        raise invalid("prompt", f"has too many items: their number times {limit}")
    requests = [
        ApiRequest(each, params, model=body.model, user=body.user, stream=bool(body.stream))
        for each in prompts
    ]
    echoes = [
        await _echo(service, each, body.logprobs is not None) if body.echo else None for each in requests
    ]
    info = await service.describe(body.model)
    echoed = sum(echo.length for echo in echoes if echo)
    most = _tokens_per_choice(params, len(prompts), echoed, info["max_answer_tokens"])
    if params.max_tokens is None or params.max_tokens > most:
        params = replace(params, max_tokens=most)
    for request in requests:
        request.params = params
    envelope = Envelope(body, info["model"], "cmpl-", "text_completion")
    writers = [PromptWriter(envelope, index * n, body.logprobs, echo) for index, echo in enumerate(echoes)]
    at_once = max(1, int(info["max_num_seqs"] * SHARE_OF_BATCH) // max(n, params.num_beams))
    chunks = merge([service.generate(request) for request in requests], at_once, bool(body.stream))
    if body.stream:
        return Stream(chunks, _events(chunks, writers, envelope))
    async with aclosing(chunks):
        choices = [choice async for index, chunk in chunks for choice in await writers[index].write(chunk)]
    return envelope.whole(sorted(choices, key=lambda choice: choice["index"]))


def _tokens_per_choice(params: SamplingParams, prompts: int, echoed: int, limit: int) -> int:
    """The engine bounds each prompt's answer. Here they add up, and each choice repeats its prompt."""
    copies = params.n * (1 + (params.logprobs or 0))
    fewest = 0 if params.max_tokens == 0 else params.min_tokens or 1
    if (size := (echoed + prompts * fewest) * copies) > limit:
        raise HttpError(
            400,
            f"the answer would hold at least {size} tokens, counting every prompt, choice, echo and logprob, "
            f"but the limit is {limit} (max_answer_tokens); lower n or logprobs, or send less at once",
        )
    return (limit // copies - echoed) // prompts


async def _echo(service: Service, request: ApiRequest, with_tokens: bool) -> Echo:
    prompt: Any = request.prompt
    text = prompt if isinstance(prompt, str) else await service.detokenize(request, prompt)
    if not with_tokens:
        return Echo(text, "", len(text) // CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt))
    ids = await service.tokenize(request, prompt) if isinstance(prompt, str) else prompt
    return Echo(text, await service.detokenize(request, ids[:1]), len(ids))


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
        self._envelope.count(chunk, is_first=not self._offsets)
        if not self._offsets:
            echo = self._echo
            self._offsets = [Offsets(len(echo.text) if echo else 0) for _ in chunk.choices]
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


async def _events(chunks: Merged, writers: list[PromptWriter], envelope: Envelope) -> Events:
    async for index, chunk in chunks:
        yield [*map(envelope.event, await writers[index].write(chunk))]
    yield envelope.last_events()


async def merge(streams: Sequence[Chunks], at_once: int, in_step: bool) -> Merged:
    """`in_step`, no chunk comes until those that start have begun, so that their refusals come first."""
    if len(streams) == 1:
        async with aclosing(streams[0]) as only:
            async for chunk in only:
                yield 0, chunk
        return
    reads: dict[asyncio.Future[Completion | None], int] = {}
    waiting = iter(range(len(streams)))

    def read(indices: Iterable[int]) -> None:
        reads.update({asyncio.ensure_future(anext(streams[index], None)): index for index in indices})

    try:
        read(islice(waiting, at_once))
        await asyncio.gather(*(reads if in_step else ()))
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for each in sorted(done, key=reads.__getitem__):
                index, next_chunk = reads.pop(each), each.result()
                read(islice(waiting, 1) if next_chunk is None else [index])
                if next_chunk is not None:
                    yield index, next_chunk
    finally:
        for each in reads:
            each.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()

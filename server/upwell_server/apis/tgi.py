"""The dialect of Hugging Face's Text Generation Inference."""

from codecs import utf_8_decode
from collections import deque
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from upwell_client import Completion, Logprob
from upwell_client.pacing import paced
from upwell_client.results import Position
from upwell_engine.request import NEUTRAL_SAMPLING
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Dialect, Events, Route, Stream, encode_each
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.logprobs import likeliest
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Catalog, Chunks, Service, whole


class TgiError(BaseModel):
    error: str
    error_type: str

    @classmethod
    def of(cls, failure: HttpError) -> "TgiError":
        kinds = {401: "unauthorized", 429: "overloaded", 503: "unhealthy"}
        kind = kinds.get(failure.status, "validation" if failure.status < 500 else "generation")
        return cls(error=failure.message, error_type=kind)


class Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: str | JsonObject

    def structured_outputs(self) -> JsonObject:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"json": self.value.get("schema", self.value)}
        return {"regex" if self.type == "regex" else "json": self.value}


_Parameters: Any = fields.body_with(
    "temperature", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "seed", "stop"
)


class Parameters(_Parameters):
    max_new_tokens: fields.PositiveCount | None = None
    do_sample: bool | None = None
    top_k: fields.PositiveCount | None = None
    grammar: Grammar | None = None
    truncate: fields.PositiveCount | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: fields.LogprobCount | None = None
    adapter_id: fields.Name | None = Field(None, description="An adapter's or an LLM's name in /v1/models.")

    best_of: Annotated[Any, Only(1)] = None
    watermark: Annotated[Any, Only(False)] = None

    @property
    def samples(self) -> bool:
        shaped = {self.temperature, self.top_p, self.typical_p} - {None, 1} or self.top_k is not None
        return bool(self.do_sample or shaped) and self.temperature != 0

    def options_given(self) -> dict[str, Any]:
        # TGI does not apply a checkpoint's defaults.
        sampling = NEUTRAL_SAMPLING | super().options_given()
        sampling |= self.given("top_k", max_tokens="max_new_tokens")
        if self.grammar:
            sampling["structured_outputs"] = self.grammar.structured_outputs()
        # TGI leaves a stop sequence in the text.
        return (
            sampling | {"include_stop_str_in_output": True} | ({} if self.samples else {"temperature": 0.0})
        )


class GenerateBody(Body):
    inputs: fields.Text
    parameters: Parameters | None = None
    stream: bool | None = Field(None, description="Chooses on `/`. The other routes' names decide for them.")


async def generate_stream(service: Service, body: GenerateBody) -> Any:
    if body.parameters and body.parameters.decoder_input_details:
        raise invalid("parameters.decoder_input_details", "is not supported in a stream")
    request, writer = await _translate(service, body, stream=True)
    chunks = service.generate(request)
    return Stream(chunks, _events(chunks, writer))


async def generate_either(service: Service, body: GenerateBody) -> Any:
    if body.stream:
        return await generate_stream(service, body)
    return [await generate(service, body)]


async def describe_server(service: Catalog) -> JsonObject:
    info = await service.describe(None)
    return {
        "model_id": info["model"],
        "model_sha": info["revision"],
        "model_dtype": info["dtype"],
        "model_device_type": info["device"].partition(":")[0],
        "model_pipeline_tag": "text-generation",
        "max_best_of": 1,
        "max_input_tokens": info["max_model_len"] - 1,
        "max_total_tokens": info["max_model_len"],
        "router": "upwell",
        "version": service.version,
    }


class TokenWriter:
    """Shares a reply's text out among its tokens. A chunk may hold several, and its text may lag them."""

    def __init__(self, parameters: Parameters, prefix: str, request: ApiRequest) -> None:
        self.parameters, self.generated_text = parameters, prefix
        self._seed, self._request = parameters.seed if parameters.samples else None, request
        self._waiting: deque[Position] = deque()
        self._unshared = ""
        self._half_character = b""
        self._count = 0
        self._ended_on_eos = False

    @property
    def _eos_ids(self) -> list[int]:
        """Variants may differ in them, and which one answers is not known in advance."""
        return list(self._request.engine.get("eos_token_ids", ()))

    async def events(self, chunk: Completion) -> list[JsonObject]:
        self.generated_text += chunk.text
        self._unshared += chunk.text
        self._waiting += chunk.logprobs or ()
        events = []
        async for position in paced(list(self._waiting)):
            if not (token := self._token(position[0], chunk.finish_reason)):
                break
            self._waiting.popleft()
            self._count += 1
            event = {"index": self._count, "token": token, "generated_text": None, "details": None}
            if top := self.parameters.top_n_tokens:
                event["top_tokens"] = [self._describe(each, each.text) for each in likeliest(position, top)]
            events.append(event)
        return events

    def empty_event(self) -> JsonObject:
        """Carries the end of a reply whose last tokens the guard withheld."""
        token = {"id": next(iter(self._eos_ids), 0), "text": "", "logprob": 0.0, "special": True}
        return {"index": self._count + 1, "token": token, "details": None}

    def details(self, finish_reason: str | None) -> JsonObject:
        reason = (
            "eos_token" if self._ended_on_eos else "length" if finish_reason == "length" else "stop_sequence"
        )
        return {"finish_reason": reason, "generated_tokens": self._count, "seed": self._seed}

    def _token(self, token: Logprob, finish_reason: str | None) -> JsonObject | None:
        """None until the text shows whether the token wrote anything."""
        if token.token_id in self._eos_ids:
            self._ended_on_eos = True
            return self._describe(token, token.text)
        data = self._half_character + token.token_bytes
        text, used = utf_8_decode(data, "replace", False)
        if finish_reason and len(self._waiting) == 1 and (self._unshared or not text):
            text = self._unshared
        elif not self._unshared.startswith(text):
            if text.startswith(self._unshared) and not finish_reason:
                return None
            return self._describe(token, token.text) | {"special": True}
        self._unshared, self._half_character = self._unshared[len(text) :], data[used:]
        return self._describe(token, text)

    def _describe(self, token: Logprob, text: str) -> JsonObject:
        special = token.token_id in self._eos_ids
        return {"id": token.token_id, "text": text, "logprob": token.logprob, "special": special}


async def _translate(service: Service, body: GenerateBody, stream: bool) -> tuple[ApiRequest, TokenWriter]:
    parameters = body.parameters or Parameters()
    sampling = parameters.options_given()
    if stream or parameters.details or parameters.decoder_input_details:
        sampling["logprobs"] = parameters.top_n_tokens or 0
    if parameters.decoder_input_details:
        sampling["prompt_logprobs"] = 0
    request = ApiRequest(body.inputs, sampling_params(sampling), model=parameters.adapter_id, stream=stream)
    if parameters.truncate or parameters.decoder_input_details:
        ids = await service.tokenize(request, body.inputs)
        request.prompt = ids[-parameters.truncate :] if parameters.truncate else ids
    prefix = body.inputs if parameters.return_full_text else ""
    return request, TokenWriter(parameters, prefix, request)


async def generate(service: Service, body: GenerateBody) -> JsonObject:
    request, writer = await _translate(service, body, stream=False)
    answer = await whole(service.generate(request))
    events = await writer.events(answer)
    if request.params.logprobs is None:
        return {"generated_text": writer.generated_text}
    details = writer.details(answer.finish_reason) | {
        "prefill": [],
        "tokens": await encode_each(each["token"] for each in events),
    }
    if writer.parameters.top_n_tokens:
        details["top_tokens"] = await encode_each(each["top_tokens"] for each in events)
    if answer.prompt_logprobs and isinstance(request.prompt, list):
        first_text = await service.detokenize(request, request.prompt[:1])
        scored = (position[0] for position in answer.prompt_logprobs if position)
        details["prefill"] = [
            {"id": request.prompt[0], "text": first_text, "logprob": None},
            *await encode_each(
                {"id": each.token_id, "text": each.text, "logprob": each.logprob} for each in scored
            ),
        ]
    return {"generated_text": writer.generated_text, "details": details}


async def _events(chunks: Chunks, writer: TokenWriter) -> Events:
    last = []
    async for chunk in chunks:
        events = await writer.events(chunk)
        if chunk.finish_reason:
            events = events or [writer.empty_event()]
            events[-1]["generated_text"] = writer.generated_text
            if writer.parameters.details:
                events[-1]["details"] = writer.details(chunk.finish_reason) | {
                    "input_length": chunk.num_input_tokens
                }
            last = [events.pop()]
        yield events
    # Clients may leave at this event, so it waits until the request is over and its answer cached.
    yield last


DIALECT = Dialect(
    "TGI",
    [
        Route("POST", "/generate", generate),
        Route("POST", "/generate_stream", generate_stream, may_stream=True),
        Route("POST", "/", generate_either, may_stream=True),
        Route("GET", "/info", describe_server),
    ],
    other_paths=["/health"],
    error=TgiError,
    statuses={400: 422, 502: 424},
)

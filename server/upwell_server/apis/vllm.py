"""vLLM's /tokenize and /detokenize."""

from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Dialect, Route
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import Body, JsonObject
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Catalog


class TokenizeBody(fields.TemplateOptions):
    model: fields.Name | None = None
    prompt: str | None = None
    messages: fields.ChatMessages | None = None
    tools: fields.Tools | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    model: fields.Name | None = None
    tokens: fields.AnyTokenIds


async def tokenize(service: Catalog, body: TokenizeBody) -> JsonObject:
    if (body.prompt is None) == (body.messages is None):
        raise HttpError(400, "the body must have exactly one of prompt and messages")
    prompt: str | Chat = body.prompt or ""
    if body.messages is not None:
        tools = fields.as_dicts(body.tools)
        prompt = Chat(
            fields.as_dicts(body.messages), tools, "auto" if tools else None, **body.template_options()
        )
    request = ApiRequest(prompt, sampling_params(body.given("add_special_tokens")), model=body.model)
    context = (await service.describe(body.model))["max_model_len"]
    ids = await service.prompt_ids(request) if prompt else []
    pieces = await service.spell(request, [[id] for id in ids]) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": pieces}


async def detokenize(service: Catalog, body: DetokenizeBody) -> JsonObject:
    (text,) = await service.spell(ApiRequest("?", sampling_params({}), model=body.model), [body.tokens])
    return {"prompt": text}


DIALECT = Dialect(
    "vLLM",
    [Route("POST", "/tokenize", tokenize, takes_images=True), Route("POST", "/detokenize", detokenize)],
)

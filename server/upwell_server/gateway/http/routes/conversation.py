"""/conversation: one user message a request, with the history kept by the server."""

import hashlib
import re
import secrets
from typing import Annotated, Any

from fastapi import Path
from pydantic import Field

from upwell_client import Completion
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route, Stream
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, current_context, sampling_params
from upwell_server.apis.common.service import whole
from upwell_server.apis.openai.shared import ConstrainedSampling, TextOnly
from upwell_server.gateway.service import Gateway

SESSION_ID = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"
SessionInPath = Annotated[str, Path(pattern=SESSION_ID)]
_ISSUED_ID = re.compile("upwell-[0-9a-f]{32}")


class TurnBody(ConstrainedSampling, TextOnly, fields.TemplateOptions):
    message: fields.Text
    session_id: Annotated[str, Field(pattern=SESSION_ID)] | None = None
    system: fields.Text | None = None
    model: fields.Name | None = None
    stream: bool | None = None
    images: fields.Images | None = None
    n: Annotated[Any, Only(1)] = None
    messages: Annotated[Any, Only([])] = None


async def take_turn(gateway: Gateway, body: TurnBody) -> Any:
    session_id = body.session_id or f"upwell-{secrets.token_hex(16)}"
    if body.session_id and _ISSUED_ID.fullmatch(session_id):
        # Its caller counts on a history, and must hear if that is gone.
        await read_conversation(gateway, session_id, body.model)
    system = [{"role": "system", "content": body.system}] if body.system else []
    request = ApiRequest(
        Chat(
            [*system, {"role": "user", "content": body.message, "images": body.images}],
            **body.template_options(),
        ),
        sampling_params(body.options_given() | body.limit_given()),
        model=body.model,
        session_id=_stored_id(session_id),
        stream=bool(body.stream),
    )
    chunks = gateway.generate(request)
    if body.stream:
        return Stream(chunks, ([_reply(chunk, session_id)] async for chunk in chunks))
    return _reply(await whole(chunks), session_id)


async def read_conversation(
    gateway: Gateway, session_id: SessionInPath, model: fields.Name | None = None
) -> JsonObject:
    if not (messages := await _act(gateway, "read_session", session_id, model)):
        raise HttpError(404, f"there is no conversation {session_id}; it may have expired")
    return {"session_id": session_id, "messages": messages}


async def delete_conversation(
    gateway: Gateway, session_id: SessionInPath, model: fields.Name | None = None
) -> None:
    await _act(gateway, "delete_session", session_id, model)


async def _act(gateway: Gateway, action: str, session_id: str, model: str | None) -> Any:
    """On the server that a turn would go to."""
    turn = ApiRequest("?", sampling_params({}), model=model, session_id=_stored_id(session_id))
    client = (await gateway.fleet.pick(turn)).client
    return await getattr(client, action)(turn.session_id, tenant=turn.params.tenant)


def _stored_id(session_id: str) -> str:
    """Each API key has conversations of its own."""
    caller = current_context().caller
    return hashlib.sha256(f"{caller} {session_id}".encode()).hexdigest() if caller else session_id


def _reply(chunk: Completion, session_id: str) -> JsonObject:
    return {
        "session_id": session_id,
        "text": chunk.text,
        "finish_reason": chunk.finish_reason,
        "dropped_turns": chunk.dropped_turns,
    } | ({"reasoning": chunk.reasoning} if chunk.reasoning else {})


ROUTES = [
    Route("POST", "/conversation", take_turn, may_stream=True, takes_images=True),
    Route("GET", "/conversation/{session_id}", read_conversation),
    Route("DELETE", "/conversation/{session_id}", delete_conversation, status=204),
]

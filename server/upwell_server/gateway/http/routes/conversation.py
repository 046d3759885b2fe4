"""/conversation: one user message a request, with the history kept by the server."""

import hashlib
import secrets
from typing import Annotated

from fastapi import Path
from pydantic import Field
from starlette.responses import Response

from upwell_client import Completion
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import PLAIN, Json
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.request import GenerationRequest
from upwell_server.gateway.http.streaming import Frames, Stream
from upwell_server.gateway.service import Caller, Chunks, CurrentGateway, whole

SESSION_ID = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"
SessionInPath = Annotated[str, Path(pattern=SESSION_ID)]

router = PLAIN.router()


class TurnBody(fields.Body):
    message: fields.Text
    session_id: Annotated[str, Field(pattern=SESSION_ID)] | None = None
    system: fields.Text | None = None
    model: fields.Name | None = None
    stream: bool | None = None
    max_tokens: fields.PositiveCount | None = None
    temperature: fields.Temperature | None = None
    top_k: fields.TopK | None = None
    top_p: fields.Share | None = None
    seed: fields.Seed | None = None
    stop: fields.Phrase | fields.Phrases | None = None


@router.post("/conversation", responses=PLAIN.may_stream)
async def take_turn(body: TurnBody, gateway: CurrentGateway, caller: Caller) -> Response:
    session_id = body.session_id or secrets.token_hex(16)
    system = [{"role": "system", "content": body.system}] if body.system else []
    request = GenerationRequest(
        model=body.model,
        caller=caller,
        session_id=_stored_id(caller, session_id),
        messages=[*system, {"role": "user", "content": body.message}],
        sampling=body.given("max_tokens", "temperature", "top_k", "top_p", "seed", "stop"),
        stream=bool(body.stream),
    )
    chunks = gateway.generate(request)
    if body.stream:
        return Stream(PLAIN, chunks, _frames(chunks, session_id))
    return Json(_reply(await whole(chunks), session_id))


@router.get("/conversation/{session_id}")
async def read_conversation(
    session_id: SessionInPath, gateway: CurrentGateway, caller: Caller, model: fields.Name | None = None
) -> JsonObject:
    stored = _stored_id(caller, session_id)
    backend = await gateway.fleet.pick(GenerationRequest(model=model, caller=caller, session_id=stored))
    if not (messages := await backend.client.read_session(stored)):
        raise HttpError(404, f"there is no conversation {session_id}; it may have expired")
    return {"session_id": session_id, "messages": messages}


@router.delete("/conversation/{session_id}", status_code=204)
async def delete_conversation(
    session_id: SessionInPath, gateway: CurrentGateway, caller: Caller, model: fields.Name | None = None
) -> None:
    stored = _stored_id(caller, session_id)
    backend = await gateway.fleet.pick(GenerationRequest(model=model, caller=caller, session_id=stored))
    await backend.client.delete_session(stored)


def _stored_id(caller: str, session_id: str) -> str:
    """Each API key has conversations of its own."""
    return hashlib.sha256(f"{caller} {session_id}".encode()).hexdigest() if caller else session_id


def _reply(chunk: Completion, session_id: str) -> JsonObject:
    return {
        "session_id": session_id,
        "text": chunk.text,
        "finish_reason": chunk.finish_reason,
        "dropped_turns": chunk.dropped_turns,
    }


async def _frames(chunks: Chunks, session_id: str) -> Frames:
    async for chunk in chunks:
        yield PLAIN.frame(_reply(chunk, session_id))

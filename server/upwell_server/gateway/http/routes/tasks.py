"""/tasks: requests that wait in Redis for an `upwell worker`, and whose results are fetched later."""

import asyncio
import functools
import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field

from upwell_client.errors import Overloaded, UpwellError
from upwell_client.task_store import DEFAULT_TTL, TaskStore, task_stream
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, current_context, sampling_params
from upwell_server.apis.openai.completions import DEFAULT_MAX_TOKENS
from upwell_server.apis.openai.shared import Sampling, TextOnly
from upwell_server.gateway.service import Gateway
from upwell_server.inline_images import aside
from upwell_server.model_client import spelled

MAX_TTL = 7 * DEFAULT_TTL

log = logging.getLogger(__name__)
_store = functools.cache(TaskStore)


class TaskBody(Sampling, TextOnly):
    model: fields.Name | None = None
    prompt: fields.Text | None = None
    messages: fields.ChatMessages | None = None
    ttl: Annotated[int, Field(ge=1, le=MAX_TTL), fields.Whole] | None = None
    stream: Annotated[Any, Only(False)] = None
    response_format: Annotated[Any, Only({"type": "text"})] = None
    guided_json: Annotated[Any, Only()] = None
    guided_regex: Annotated[Any, Only()] = None
    guided_choice: Annotated[Any, Only()] = None
    chat_template_kwargs: Annotated[Any, Only({})] = None
    reasoning_effort: Annotated[Any, Only()] = None
    continue_final_message: Annotated[Any, Only(False)] = None
    add_generation_prompt: Annotated[Any, Only(True)] = None
    chat_template: Annotated[Any, Only()] = None
    documents: Annotated[Any, Only([])] = None
    system: Annotated[Any, Only("")] = None
    images: Annotated[Any, Only([], instead="images go in messages")] = None


async def submit_task(gateway: Gateway, body: TaskBody) -> JsonObject:
    if (body.prompt is None) == (body.messages is None):
        raise HttpError(400, "a task must have exactly one of prompt and messages")
    prompt = body.prompt or Chat(fields.as_dicts(body.messages))
    limit = body.limit_given().get("max_tokens") or (DEFAULT_MAX_TOKENS if body.prompt else None)
    asked = ApiRequest(prompt, sampling_params(body.options_given(), limit), model=body.model)
    if isinstance(prompt, Chat):
        await aside(asked.has_images, prompt.images)  # A worker would find a bad one only later.
    request: JsonObject = {"messages": prompt.messages} if isinstance(prompt, Chat) else {"prompt": prompt}
    task_id = secrets.token_hex(16)
    with _reaching(gateway.settings.redis) as store:
        staffed = {model.name for model in await asyncio.to_thread(store.models)}
    models = await _models(gateway, asked)
    name, adapter = next((each for each in models if each[0] in staffed), models[0])
    if name not in staffed:
        log.warning("A task waits, as no worker has the model %s.", name)
    request["sampling"] = spelled(asked.params) | ({"lora_name": adapter} if adapter else {})
    stream = task_stream(name)
    requests = {_stored_id(task_id): await aside(asked.has_images, json.dumps, request)}
    with _reaching(gateway.settings.redis) as store:
        await asyncio.to_thread(store.submit, stream, requests, body.ttl or DEFAULT_TTL, asked.context.caller)
    return {"id": task_id, "status": "queued", "result": None, "error": None}


async def read_task(gateway: Gateway, task_id: str) -> JsonObject:
    with _reaching(gateway.settings.redis) as store:
        # The ids of a job's rows, and of other callers' tasks, are not alphanumeric.
        task = (await asyncio.to_thread(store.read, [_stored_id(task_id)]))[0] if task_id.isalnum() else None
    if task is None:
        raise HttpError(404, f"there is no task {task_id[:64]}; it may have expired")
    return asdict(task) | {"id": task_id}


async def _models(gateway: Gateway, asked: ApiRequest) -> list[tuple[str, str | None]]:
    """The LLMs and adapters that would answer it now, best first. Workers do not know a route's name."""
    targets = [each for pool in await gateway.fleet.pools(asked) for each in pool.targets.values()]
    if not any(each.backend.names for each in targets):
        await asyncio.gather(*(each.backend.llm.refresh() for each in targets))
    if models := [(each.backend.names[0], each.adapter) for each in targets if each.backend.names]:
        return models
    raise HttpError(503, "no server has said yet which model this task is for")


def _stored_id(task_id: str) -> str:
    """Each API key has tasks of its own."""
    return f"{caller}:{task_id}" if (caller := current_context().caller) else task_id


@contextmanager
def _reaching(url: str | None) -> Iterator[TaskStore]:
    """Redis's address, and what is wrong with it, go to the log and not to the caller."""
    if url is None:
        raise HttpError(501, "tasks need Redis: start the gateway with --redis")
    try:
        yield _store(url)
    except UpwellError as error:
        if isinstance(error, Overloaded):
            raise
        log.warning("%s", error)
        raise HttpError(503, "the tasks' Redis is not usable; the gateway's log says why") from None


ROUTES = [
    Route("POST", "/tasks", submit_task, status=202, takes_images=True),
    Route("GET", "/tasks/{task_id}", read_task),
]

"""Requests that wait in Redis for an `upwell worker`, and whose results are fetched later."""

import json
import secrets
import time
from typing import Any, Self

from upwell_client import generation
from upwell_client.errors import DeadlineExceeded, InvalidArgument
from upwell_client.generation import Messages, Prompt
from upwell_client.task_store import DEFAULT_TTL, Task, TaskStore, task_stream

POLL_SECONDS = 0.05


class Tasks:
    def __init__(self, redis_url: str, *, model: str | None = None, ttl: int = DEFAULT_TTL) -> None:
        """With `model`, only workers with the model of that name answer. Several models need it.

        A task may wait `ttl` seconds for a worker, and its result is then kept for as long.
        """
        if type(ttl) is not int or not 0 < ttl < 2**31:
            raise InvalidArgument(f"ttl must be a whole number of seconds above 0, not {ttl!r}")
        self._store, self._model, self._ttl = TaskStore(redis_url), model, ttl

    def submit(
        self, prompt: Prompt | None = None, *, messages: Messages | None = None, **sampling: Any
    ) -> str:
        """Returns the task's id. The arguments are those of `Client.generate`, or of `Client.chat`."""
        request: dict[str, Any]
        if prompt is not None and messages is None:
            if sampling.pop("images", None):
                raise InvalidArgument("a task's images go with messages, not with a prompt")
            (content,) = generation.prompt_inputs(prompt, {}).values()
            request = {"prompt": content}
        elif messages is not None and prompt is None:
            inputs = generation.chat_inputs(messages, {"images": sampling.pop("images", None)})
            request = {"messages": json.loads(str(inputs["messages"]))}
            sampling = {"max_tokens": None} | sampling
        else:
            raise InvalidArgument("a task must have exactly one of prompt and messages")
        spelled = generation.sampling_inputs(sampling, None, False)["sampling_parameters"]
        request["sampling"] = json.loads(str(spelled))
        task_id = secrets.token_hex(16)
        if self._model is None and len(names := {each.name for each in self._store.models()}) > 1:
            raise InvalidArgument(f"there are workers for {', '.join(sorted(names))}; choose one with model=")
        self._store.submit(task_stream(self._model), {task_id: json.dumps(request)}, self._ttl)
        return task_id

    def get(self, task_id: str) -> Task | None:
        """None if there is no such task, or it has expired."""
        return self._store.read([task_id])[0]

    def wait(self, task_id: str, timeout: float | None = None) -> Task:
        """Returns the task once it is done or has failed."""
        began = time.monotonic()
        while task := self.get(task_id):
            if task.status != "queued":
                return task
            if timeout is not None and time.monotonic() - began >= timeout:
                raise DeadlineExceeded(f"task {task_id} is still queued after {timeout} s")
            time.sleep(POLL_SECONDS)
        raise InvalidArgument(f"there is no task {task_id}; it may have expired")

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

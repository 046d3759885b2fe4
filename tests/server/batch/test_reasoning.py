"""A reasoning model's thoughts reach a job's output and a task's result."""

import asyncio
from types import SimpleNamespace

from upwell_client import Choice, Completion
from upwell_server.batch.local import Local


class Thinker(Local):
    def __init__(self):
        self.model, self.info = SimpleNamespace(name="thinker"), {"model": "thinker"}

    async def complete(self, request):
        return Completion([Choice(0, "Hello", [1], "stop", reasoning="Hm.")], 1)


def test_a_result_keeps_the_reasoning():
    request = {"messages": [{"role": "user", "content": "Hi"}], "sampling": {}}
    result = asyncio.run(Thinker().answer(request))["result"]
    assert (result["text"], result["reasoning"], result["choices"][0]["reasoning"]) == ("Hello", "Hm.", "Hm.")

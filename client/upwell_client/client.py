"""The blocking client."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np

from upwell_client import exported, generation, plans
from upwell_client.generation import Messages, Prompt
from upwell_client.protocol import DEFAULT_URL, Inputs, Outputs, Transport, checked_timeout, is_grpc
from upwell_client.results import Classification, Completion, Embeddings, Ranked


class Client:
    """Calls a Triton server at `http://host:8000` or `grpc://host:8001`. Threads may share one.

    `timeout` is the default, in seconds, for the whole of each call. Keyword arguments that a method
    does not name are sampling parameters, which the server checks.
    """

    def __init__(self, url: str = DEFAULT_URL, *, timeout: float | None = None) -> None:
        self.url = url
        self._timeout = checked_timeout(timeout)
        self._transport = _transport_for(url)
        self._codec = self._transport.codec

    def generate(
        self, prompt: Prompt, *, model: str = "llm", timeout: float | None = None, **sampling: Any
    ) -> Completion:
        """Completes a text or a list of token ids. `sampling` also takes `images`."""
        return self._whole(model, generation.prompt_inputs(prompt, sampling), sampling, timeout)

    def stream(
        self, prompt: Prompt, *, model: str = "llm", timeout: float | None = None, **sampling: Any
    ) -> Generator[Completion, None, None]:
        """Yields the completion as it is made. Closing the generator cancels the request."""
        return self._chunks(model, generation.prompt_inputs(prompt, sampling), sampling, timeout, stream=True)

    def chat(
        self, messages: Messages, *, model: str = "chat", timeout: float | None = None, **options: Any
    ) -> Completion:
        """Answers messages, or one user's text. `options` also take `tools`, `images` and `session_id`."""
        return self._whole(model, generation.chat_inputs(messages, options), options, timeout)

    def stream_chat(
        self, messages: Messages, *, model: str = "chat", timeout: float | None = None, **options: Any
    ) -> Generator[Completion, None, None]:
        return self._chunks(model, generation.chat_inputs(messages, options), options, timeout, stream=True)

    def read_session(self, session_id: str, **options: Any) -> list[dict[str, Any]]:
        return generation.read_json(self._act_on_session(session_id, "read", **options))

    def reset_session(self, session_id: str, **options: Any) -> None:
        self._act_on_session(session_id, "reset", **options)

    def delete_session(self, session_id: str, **options: Any) -> None:
        self._act_on_session(session_id, "delete", **options)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, np.ndarray],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, np.ndarray]:
        """Runs any model that is not decoupled. Strings come back as arrays of `bytes`."""
        return self._run(plans.infer(self._codec, model, inputs, outputs, version), timeout)

    def classify(
        self, model: str, texts: exported.Classifiable, *, timeout: float | None = None
    ) -> list[Classification]:
        """One result for each text of `NAME_text`, image of `NAME_image`, or list of token ids of `NAME`."""
        return self._run(exported.classify(self._codec, model, texts), timeout)

    def embed(
        self,
        model: str,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> Embeddings:
        """One vector for each text, from an exported embedder's `NAME_text` model."""
        return self._run(exported.embed(self._codec, model, texts, prompt_name, truncate), timeout)

    def rerank(
        self,
        model: str,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[Ranked]:
        """Each document's place and score, best first, from an exported reranker's `NAME_pair` model."""
        plan = exported.rerank(self._codec, model, query, documents, top_n, prompt_name, truncate)
        return self._run(plan, timeout)

    def is_ready(self, model: str | None = None, *, timeout: float | None = None) -> bool:
        """Whether the server, or one model, takes requests. False too where nothing answers."""
        return self._run(plans.is_ready(self._codec, model), timeout)

    def models(self, *, timeout: float | None = None) -> list[str]:
        """The names of the Triton models that are ready."""
        return self._run(plans.models(self._codec), timeout)

    def metadata(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        """A Triton model's `versions`, and the name, datatype and shape of its `inputs` and `outputs`."""
        return self._run(plans.metadata(self._codec, model), timeout)

    def info(self, model: str | None = None, *, timeout: float | None = None) -> dict[str, Any]:
        """Describes the first LLM, or the one of a Triton model: `model`, `revision`, `adapters` and more."""
        if model is None:
            return self._run(plans.info(self._codec), timeout)
        exchange = self._codec.generate(model, generation.INFO_INPUTS)
        return generation.read_json(
            list(self._transport.stream(exchange, checked_timeout(timeout) or self._timeout))
        )

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, plan: plans.Plan[plans.Result], timeout: float | None) -> plans.Result:
        return plans.run(plan, self._transport, checked_timeout(timeout) or self._timeout)

    def _act_on_session(
        self, session_id: str, action: str, model: str = "chat", tenant: str | None = None
    ) -> list[Outputs]:
        exchange = self._codec.generate(model, generation.session_inputs(session_id, action, tenant))
        return list(self._transport.stream(exchange, self._timeout))

    def _whole(
        self, model: str, inputs: Inputs, sampling: dict[str, Any], timeout: float | None
    ) -> Completion:
        stream = self._codec.must_stream_to_cancel
        with closing(self._chunks(model, inputs, sampling, timeout, stream)) as chunks:
            return Completion.join(chunks)

    def _chunks(
        self, model: str, inputs: Inputs, sampling: dict[str, Any], timeout: float | None, stream: bool
    ) -> Generator[Completion, None, None]:
        timeout = checked_timeout(timeout) or self._timeout
        exchange = self._codec.generate(model, inputs | generation.sampling_inputs(sampling, timeout, stream))
        reader = generation.ChunkReader()
        with closing(self._transport.stream(exchange, timeout)) as responses:
            # A response without tensors only says that the request is over.
            yield from map(reader.read, filter(None, responses))
        reader.end()


def _transport_for(url: str) -> Transport:
    # Each library takes a noticeable time to import, and a program needs only one.
    if is_grpc(url):
        from upwell_client.grpc_transport import GrpcTransport

        return GrpcTransport(url)
    from upwell_client.http_blocking import HttpTransport

    return HttpTransport(url)

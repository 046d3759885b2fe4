"""Reranking, as the clients of Cohere, Jina, vLLM and Text Embeddings Inference (TEI) ask for it."""

import math
import secrets
from typing import Annotated, Any

from pydantic import BaseModel, Field

from upwell_client import Ranked
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Dialect, Route
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import JsonObject, Only
from upwell_server.apis.common.service import Catalog


class RerankError(BaseModel):
    """Cohere's clients read `message`, Jina's `detail`, and TEI's `error`."""

    message: str
    detail: str
    error: str

    @classmethod
    def of(cls, failure: HttpError) -> "RerankError":
        return cls(message=failure.message, detail=failure.message, error=failure.message)


class TextObject(fields.Body):
    text: fields.Text


class RerankBody(fields.Body):
    model: fields.Name | None = None
    query: fields.Text | TextObject
    documents: Annotated[list[str | JsonObject], fields.ManyTexts] | None = None
    top_n: fields.PositiveCount | None = None
    return_documents: bool | None = Field(None, description="True by default, except on /v2/rerank.")
    rank_fields: Annotated[list[fields.Name], Field(max_length=64)] | None = Field(
        None, description="Of documents that are objects. By default, `text`."
    )
    prompt_name: fields.Name | None = None
    max_tokens_per_doc: fields.PositiveCount | None = None

    texts: Annotated[list[str], fields.ManyTexts] | None = Field(
        None, description="TEI's name for `documents`. The answer then has TEI's shape."
    )
    raw_scores: bool | None = Field(None, description="Logits, in place of scores from 0 to 1.")
    return_text: bool | None = None
    truncate: bool | None = None

    # Hints, which ask nothing of the answer.
    max_chunks_per_doc: float | None = None
    priority: float | None = None

    instruction: Annotated[Any, Only("")] = None
    relevant_spans: Annotated[Any, Only()] = None
    return_embeddings: Annotated[Any, Only(False)] = None
    truncation_direction: Annotated[Any, Only("Right", "right")] = None

    def passages(self) -> list[str]:
        if (self.documents is None) == (self.texts is None):
            raise HttpError(400, "the body must have exactly one of documents and texts")
        return self.texts or [self._passage(index, each) for index, each in enumerate(self.documents or ())]

    def _passage(self, index: int, document: str | JsonObject) -> str:
        if isinstance(document, str):
            return document
        names = list(dict.fromkeys(self.rank_fields or ["text"]))
        found = {name: document[name] for name in names if type(document.get(name)) in (str, int, float)}
        if not found:
            raise invalid(f"documents[{index}]", f"needs text in {' or '.join(names):.200}")
        return "\n".join(f"{name}: {text}" if len(names) > 1 else str(text) for name, text in found.items())

    def score(self, ranked: Ranked) -> float:
        """All these APIs promise 0 to 1, though many a checkpoint has no sigmoid of its own."""
        odds = math.exp(-abs(ranked.logit))
        return ranked.logit if self.raw_scores else (1 if ranked.logit > 0 else odds) / (1 + odds)


async def rerank(service: Catalog, body: RerankBody) -> Any:
    passages = body.passages()
    options = body.given("prompt_name", "truncate")
    query = body.query if isinstance(body.query, str) else body.query.text
    ranked, model = await service.rerank(body.model, query, passages, **options)
    counts = [each.num_input_tokens for each in ranked]
    if body.max_tokens_per_doc and max(counts) > body.max_tokens_per_doc:
        problem = f"cannot cut a pair of {max(counts)} tokens; only the model's own limit does"
        raise invalid("max_tokens_per_doc", problem)
    best = ranked[: body.top_n]
    if body.documents is None:
        return [
            {"index": each.index, "score": body.score(each)}
            | ({"text": passages[each.index]} if body.return_text else {})
            for each in best
        ]
    results: list[JsonObject] = [{"index": each.index, "relevance_score": body.score(each)} for each in best]
    for result in results if body.return_documents is not False else ():
        given = body.documents[index := result["index"]]
        result["document"] = {"text": passages[index]} | (given if isinstance(given, dict) else {})
    return {
        "id": secrets.token_hex(16),
        "model": body.model or model,
        "object": "list",
        "results": results,
        "usage": {"total_tokens": sum(counts)},
        "meta": {"billed_units": {"search_units": 1}, "tokens": {"input_tokens": sum(counts)}},
    }


async def rerank_v2(service: Catalog, body: RerankBody) -> Any:
    body.return_documents = bool(body.return_documents)
    return await rerank(service, body)


DIALECT = Dialect(
    "Rerank",
    [
        Route("POST", "/v1/rerank", rerank),
        Route("POST", "/v2/rerank", rerank_v2),
        Route("POST", "/rerank", rerank),
    ],
    error=RerankError,
)

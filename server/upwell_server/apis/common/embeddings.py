"""What OpenAI's and Ollama's embedding routes share."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from upwell_server.apis.common import fields
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.service import DEFAULT_TAG, Service


class Embedded(NamedTuple):
    vectors: np.ndarray
    tokens: int
    model: str


class EmbeddingOptions(fields.Body):
    model: fields.Name | None = None
    dimensions: fields.PositiveCount | None = Field(None, description="Keep the first so many of a vector.")
    prompt_name: fields.Name | None = Field(None, description="One of the checkpoint's, such as `query`.")

    async def embed(self, service: Service, texts: str | list[str], **options: Any) -> Embedded:
        model = self.model and self.model.removesuffix(DEFAULT_TAG)
        result, name = await service.embed(model, texts, **options | self.given("prompt_name"))
        vectors = result.vectors.astype("<f4")
        if self.dimensions and self.dimensions != (width := vectors.shape[1]):
            if self.dimensions > width:
                raise invalid("dimensions", f"may be at most the model's own {width}")
            # Unit vectors stay so, as OpenAI's do: callers take their dot product for the cosine.
            are_unit = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3)
            vectors = vectors[:, : self.dimensions]
            if are_unit:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return Embedded(vectors, sum(result.num_input_tokens), name)

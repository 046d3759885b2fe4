"""/v1/embeddings, on exported embedding models."""

from typing import Any, Literal

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import encode_each
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.service import Service


class EmbeddingBody(fields.Body):
    model: fields.Name | None = None
    input: fields.Text | fields.Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: fields.PositiveCount | None = None
    user: str | None = None


async def embeddings(service: Service, body: EmbeddingBody) -> Any:
    result, model = await service.embed(body.model, body.input)
    vectors, tokens = result.vectors.astype("<f4"), sum(result.num_input_tokens)
    if body.dimensions not in (None, vectors.shape[1]):
        raise invalid("dimensions", f"is not supported, and may only be the model's own {vectors.shape[1]}")
    is_packed = body.encoding_format == "base64"
    # Bytes are encoded as base64.
    spelled = await encode_each(row.tobytes() if is_packed else row.tolist() for row in vectors)
    return {
        "object": "list",
        "model": body.model or model,
        "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(spelled)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

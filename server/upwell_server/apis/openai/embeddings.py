"""/v1/embeddings, on exported embedding models."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import encode_each
from upwell_server.apis.common.embeddings import EmbeddingOptions
from upwell_server.apis.common.service import Service


def _not_token_ids(given: Any) -> Any:
    match given:
        case [int(), *_] | [[int(), *_], *_]:
            raise PydanticCustomError(
                "unsupported",
                "holds token ids, which mean other words to this model's tokenizer; send text. "
                "In LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            )
    return given


class EmbeddingBody(EmbeddingOptions):
    input: Annotated[fields.Text | fields.Texts, BeforeValidator(_not_token_ids)]
    encoding_format: Literal["float", "base64"] | None = None
    input_type: Literal["query", "document", "passage"] | None = Field(
        None, description="NVIDIA's and Voyage's name for `prompt_name`."
    )
    user: str | None = None


async def embeddings(service: Service, body: EmbeddingBody) -> Any:
    prompt = "document" if body.input_type == "passage" else body.input_type
    vectors, tokens, model = await body.embed(service, body.input, prompt_name=prompt)
    is_packed = body.encoding_format == "base64"
    # Bytes are encoded as base64.
    spelled = await encode_each(row.tobytes() if is_packed else row.tolist() for row in vectors)
    return {
        "object": "list",
        "model": body.model or model,
        "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(spelled)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

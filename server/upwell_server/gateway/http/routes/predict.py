"""/predict, on exported classifiers."""

import re
from typing import Annotated, Any

from pydantic import Field

from upwell_client import AsyncClient, Classification
from upwell_engine.images import read_images
from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route, encode_each
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import TokenIds
from upwell_server.gateway.service import Gateway
from upwell_server.inline_images import aside
from upwell_server.model_client import Task

_DATA_URL = re.compile(r"data:[\w/.+*=;-]{0,200};base64,", re.IGNORECASE)


class PredictBody(fields.Body):
    inputs: fields.Text | fields.Texts | TokenIds | Annotated[list[TokenIds], fields.ManyTexts] = Field(
        description="A text, an image as a data: URL, or token ids; or a list of one kind."
    )
    model: fields.Name | None = None
    top_k: fields.PositiveCount | None = None


async def predict(gateway: Gateway, body: PredictBody) -> Any:
    """Every label with its probability, likeliest first. A list of inputs gets a list of those."""
    is_one = isinstance(body.inputs, str) or isinstance(body.inputs[0], int)
    inputs: list[Any] = [body.inputs] if is_one else list(body.inputs)
    task: Task = "classify_ids"
    if isinstance(inputs[0], str):
        task = "classify_image" if any(map(_DATA_URL.match, inputs)) else "classify"
    try:
        results = await _classify(gateway, body.model, task, inputs)
    except HttpError as missing:
        if missing.status != 404 or task != "classify":
            raise
        # An image classifier takes bare base64 too, and says what is wrong with a URL or a path.
        try:
            results = await _classify(gateway, body.model, "classify_image", inputs)
        except HttpError:
            raise missing from None
    ranked = await encode_each(
        [{"label": label, "score": score} for label, score in each.ranked()[: body.top_k]] for each in results
    )
    return ranked[0] if is_one else ranked


async def _classify(
    gateway: Gateway, model: str | None, task: Task, inputs: list[Any]
) -> list[Classification]:
    async def ask(client: AsyncClient, name: str) -> list[Classification]:
        if task != "classify_image":
            return await client.classify(name, inputs)
        # Never a string, which the client would take for a path.
        images = await aside(True, read_images, "inputs", inputs)
        return await client.classify(name, [image.data for image in images])

    return (await gateway.fleet.ask_exported(model, task, ask))[0]


ROUTES = [Route("POST", "/predict", predict, takes_images=True)]

"""/predict, on exported classifiers."""

from typing import Any

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route, encode_each
from upwell_server.gateway.service import Gateway


class PredictBody(fields.Body):
    inputs: fields.Text | fields.Texts
    model: fields.Name | None = None


async def predict(gateway: Gateway, body: PredictBody) -> Any:
    """Every label with its probability, likeliest first. A list of texts gets a list of those."""
    results, _ = await gateway.fleet.ask_exported(
        body.model, "classify", lambda client, name: client.classify(name, body.inputs)
    )
    ranked = await encode_each(
        [{"label": label, "score": score} for label, score in sorted(each.items(), key=lambda item: -item[1])]
        for each in (result.probabilities for result in results)
    )
    return ranked[0] if isinstance(body.inputs, str) else ranked


ROUTES = [Route("POST", "/predict", predict)]

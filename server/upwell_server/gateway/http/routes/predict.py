"""/predict, on exported classifiers."""

from starlette.responses import Response

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import PLAIN, Json, encode_each
from upwell_server.gateway.service import CurrentGateway

router = PLAIN.router()


class PredictBody(fields.Body):
    inputs: fields.Text | fields.Texts
    model: fields.Name | None = None


@router.post("/predict")
async def predict(body: PredictBody, gateway: CurrentGateway) -> Response:
    """Every label with its probability, likeliest first. A list of texts gets a list of those."""
    results, _ = await gateway.fleet.ask_exported(
        body.model, "classify", lambda client, name: client.classify(name, body.inputs)
    )
    ranked = await encode_each(
        [{"label": label, "score": score} for label, score in sorted(each.items(), key=lambda item: -item[1])]
        for each in (result.probabilities for result in results)
    )
    return Json(ranked[0] if isinstance(body.inputs, str) else ranked)

"""/v1/models."""

from upwell_server.apis.common.dialect import OPENAI
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.gateway.service import CurrentGateway

router = OPENAI.router()


@router.get("/v1/models")
async def list_models(gateway: CurrentGateway) -> JsonObject:
    llms = [
        {"id": info["model"], "max_model_len": info["max_model_len"]} for info in await gateway.fleet.llms()
    ]
    exported = [{"id": name} for name in await gateway.fleet.exported_names()]
    common = {"object": "model", "created": int(gateway.started), "owned_by": "upwell"}
    return {"object": "list", "data": [each | common for each in llms + exported]}


@router.get("/v1/models/{model:path}")
async def describe_model(model: str, gateway: CurrentGateway) -> JsonObject:
    for each in (await list_models(gateway))["data"]:
        if each["id"] == model:
            return each
    raise HttpError(404, f"there is no model called {model[:200]!r}", "model", "model_not_found")

"""/v1/models."""

from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.service import DEFAULT_TAG, Catalog


async def list_models(service: Catalog) -> JsonObject:
    llms = [
        {"id": info["model"]} | {key: info[key] for key in ("max_model_len", "parent") if key in info}
        for info in await service.llms()
    ]
    exported = [{"id": name} for name in await service.exported_names()]
    common = {"object": "model", "created": int(service.started), "owned_by": "upwell"}
    return {"object": "list", "data": [each | common for each in llms + exported]}


async def describe_model(service: Catalog, model: str) -> JsonObject:
    for each in (await list_models(service))["data"]:
        if each["id"] in (model, model.removesuffix(DEFAULT_TAG)):
            return each
    raise HttpError(404, f"there is no model called {model[:200]!r}", "model", "model_not_found")

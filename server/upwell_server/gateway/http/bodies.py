"""Reads a request's body within the limits, and lets through only JSON that can be written again."""

import asyncio
from codecs import BOM_UTF8

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import parse_json
from upwell_server.gateway.settings import GatewaySettings


async def read_body(receive: Receive, declared_length: int, settings: GatewaySettings) -> bytes:
    limit, body = settings.max_body_mb * 2**20, bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout):
            while max(declared_length, len(body)) <= limit:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message["body"]
                if not message.get("more_body") and len(body) <= limit:
                    return _checked(bytes(body).removeprefix(BOM_UTF8))
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {settings.client_timeout} s") from None
    raise HttpError(413, f"the body may have at most {settings.max_body_mb} MiB (--max-body-mb)")


def _checked(body: bytes) -> bytes:
    if body:
        try:
            parse_json(body)
        except ValueError as error:
            raise HttpError(400, f"the body cannot be read as JSON: {error}") from None
    return body

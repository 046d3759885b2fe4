"""/feedback: a user's rating of one answer."""

from typing import Annotated

from pydantic import Field

from upwell_server.apis.common import fields
from upwell_server.apis.common.dialect import Route
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.request import current_context
from upwell_server.gateway.metrics import Rating
from upwell_server.gateway.service import Gateway


class FeedbackBody(fields.Body):
    id: Annotated[str, Field(min_length=1, max_length=128, description="The answer's x-request-id header.")]
    rating: Rating


async def rate_answer(gateway: Gateway, body: FeedbackBody) -> JsonObject:
    """Counts the rating for the variant that gave the answer."""
    return {
        "variant": await gateway.ratings.add(body.id, body.rating, current_context().caller),
        "rating": body.rating,
    }


ROUTES = [Route("POST", "/feedback", rate_answer)]

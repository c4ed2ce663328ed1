"""The HTTP routes of the Responses API."""

import pydantic_core
from fastapi import APIRouter, Request, Response

from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.http import json_response, parse, takes
from phalanx_router.api.responses import create
from phalanx_router.api.responses.bodies import ItemsQuery, ResponseBody
from phalanx_router.api.responses.history import input_items
from phalanx_router.api.responses.store import store_of
from phalanx_router.errors import InvalidRequestError

router = APIRouter(prefix="/v1/responses", tags=["OpenAI Responses"])


@router.post("", openapi_extra=takes(ResponseBody))
async def create_response(raw_request: Request) -> Response:
    """Answer a conversation with output items: reasoning, messages and tool calls."""
    return Exchange(raw_request, create.create)


@router.post("/input_tokens", openapi_extra=takes(ResponseBody))
async def count_input_tokens(raw_request: Request) -> Response:
    """Count the tokens of the prompt that the same body would be answered from."""
    return await create.count_input_tokens(raw_request)


@router.get("/{response_id}")
async def get_response(raw_request: Request, response_id: str) -> Response:
    """A stored response, as it was first returned."""
    if raw_request.query_params.get("stream", "false") != "false":
        raise InvalidRequestError("stream", "is not supported here: a response's events are not stored")
    return Response(store_of(raw_request).get(response_id, "response_id").reply, media_type="application/json")


@router.delete("/{response_id}")
async def delete_response(raw_request: Request, response_id: str) -> Response:
    """Forget a stored response. Those that follow it can then no longer be continued."""
    store_of(raw_request).delete(response_id, "response_id")
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/{response_id}/input_items")
async def list_input_items(raw_request: Request, response_id: str) -> Response:
    """A page of the items that a stored response answered, with those of its predecessors."""
    query = parse(ItemsQuery, {key: value for key, value in raw_request.query_params.items() if "include" not in key})
    items = input_items(store_of(raw_request).chain(response_id, "response_id"))
    ids = list(items) if query.order == "asc" else list(reversed(items))
    if query.after is not None:
        if query.after not in items:
            raise InvalidRequestError("after", "is not one of the response's input items")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return json_response(
        {
            "object": "list",
            "data": [pydantic_core.from_json(items[item_id]) for item_id in page],
            "first_id": page[0] if page else "",
            "last_id": page[-1] if page else "",
            "has_more": len(ids) > len(page),
        }
    )

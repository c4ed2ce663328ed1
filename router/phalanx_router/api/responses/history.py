"""A request's conversation: its stored predecessors and its own items, as chat messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import pydantic_core

from phalanx_router.api.common.image_fields import content_of
from phalanx_router.api.responses.bodies import ResponseBody
from phalanx_router.api.responses.custom_tools import arguments_of
from phalanx_router.api.responses.errors import NotStoredError
from phalanx_router.api.responses.items import (
    STORED_ITEM,
    AdditionalToolsItem,
    CallOutputItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    ItemReference,
    MessageItem,
    ReasoningItem,
    parts_of,
)
from phalanx_router.api.responses.store import ResponseStore, StoredResponse, new_item_id
from phalanx_router.api.responses.tools import function_name
from phalanx_router.chat.types import MAX_MESSAGES, ChatMessage, FunctionCall
from phalanx_router.errors import InvalidRequestError

_MAX_ITEMS = 4 * MAX_MESSAGES  # a turn's reasoning, text and calls are one message


class History:
    """Making it reads the store. Its methods do not, and so may run in a thread."""

    def __init__(self, body: ResponseBody, store: ResponseStore, payload_limit: int) -> None:
        self.chain = store.chain(body.previous_response_id, "previous_response_id")
        if sum(len(each.inputs) + len(each.outputs) for each in self.chain) > _MAX_ITEMS:
            raise InvalidRequestError("previous_response_id", f"has a history of more than {_MAX_ITEMS} items")
        given = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        self._given = [_resolved(item, store) for item in given]
        if sum(len(item) for item in self._given if isinstance(item, bytes)) > payload_limit:
            raise InvalidRequestError("input", f"refers to more than {payload_limit} bytes of items (--payload-limit)")

    def items(self) -> list[Item]:
        items: list[Item] = []
        for stored in self.chain:
            items += map(_parsed, stored.inputs.values())
            outputs = [*map(_parsed, stored.outputs.values())]
            match items[-1:] + outputs[:1]:
                case [MessageItem() as begun, MessageItem() as rest] if stored.is_continuation:
                    items[-1] = begun.continued(rest)
                    del outputs[0]
            items += outputs
        return [*items, *map(_parsed, self._given)]

    def inputs_to_store(self, request_id: str) -> dict[str, bytes]:
        """An item keeps its id unless the conversation has that already, since lists are paged by id."""
        taken = {item_id for each in self.chain for item_id in (*each.inputs, *each.outputs)}
        inputs: dict[str, bytes] = {}
        for index, item in enumerate(map(_parsed, self._given)):
            item_id = item.id
            if not item_id or item_id in taken or item_id in inputs:
                item_id = new_item_id(item.id_prefix, request_id, f"in{index}")
            inputs[item_id] = pydantic_core.to_json(item.listed(item_id))
        return inputs


def input_items(chain: Sequence[StoredResponse]) -> dict[str, bytes]:
    """All that the last response answered, by id."""
    groups = [items for each in chain for items in (each.inputs, each.outputs)][:-1]
    return {item_id: item for items in groups for item_id, item in items.items()}


def _resolved(item: Item | ItemReference, store: ResponseStore) -> Item | bytes:
    if isinstance(item, ItemReference):
        if (stored := store.item(item.id)) is None:
            raise NotStoredError("input", item.id)
        return stored
    if isinstance(item, ReasoningItem) and item.id and not item.text:  # some clients send back only its id
        return store.item(item.id) or item
    return item


def _parsed(item: Item | bytes) -> Item:
    return STORED_ITEM.validate_json(item) if isinstance(item, bytes) else item


def chat_messages(body: ResponseBody, items: Iterable[Item]) -> list[ChatMessage]:
    messages = [ChatMessage("system", body.instructions)] if body.instructions else []
    for is_assistant, run in groupby((item for item in items if not isinstance(item, AdditionalToolsItem)), _is_answer):
        if not is_assistant:
            messages += map(_message, run)
        elif (turn := _assistant_turn(list(run))) is not None:
            messages.append(turn)
    if body.reasoning.context == "current_turn":
        start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        messages[:start] = [replace(message, reasoning="") for message in messages[:start]]
    return messages


def _is_answer(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


def _message(item: Item) -> ChatMessage:
    if isinstance(item, CallOutputItem):
        return ChatMessage("tool", content_of(parts_of(item.output)), tool_call_id=item.call_id)
    assert isinstance(item, MessageItem)
    return ChatMessage(item.role, content_of(parts_of(item.content)))


def _assistant_turn(items: Sequence[Item]) -> ChatMessage | None:
    """None if all that it has is reasoning that cannot be read."""
    parts = [part for item in items if isinstance(item, MessageItem) for part in parts_of(item.content)]
    reasoning = "\n".join(filter(None, (item.text for item in items if isinstance(item, ReasoningItem))))
    calls = [_call(item) for item in items if isinstance(item, FunctionCallItem | CustomCallItem)]
    return ChatMessage("assistant", content_of(parts), reasoning, calls) if parts or reasoning or calls else None


def _call(item: FunctionCallItem | CustomCallItem) -> FunctionCall:
    arguments = item.arguments if isinstance(item, FunctionCallItem) else arguments_of(item.input)
    return FunctionCall(item.call_id, function_name(item.namespace, item.name), arguments)

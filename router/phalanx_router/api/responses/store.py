"""The responses that `previous_response_id` and item references can name: in memory, bounded, least recently used out.

Each response holds only its own items and its predecessor's id, so a chain takes linear memory. Using a response marks
its predecessors as used after it, so a chain is forgotten from its end, and its start stays usable.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastapi import Request

from phalanx_router.api.responses.errors import NotStoredError

_RESPONSE_OVERHEAD_BYTES = 512  # the object, its ids and its place in the store


def response_id_of(request_id: str) -> str:
    return f"resp_{request_id}"


def new_item_id(prefix: str, request_id: str, place: str) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{prefix}_{request_id}_{place}"


@dataclass(eq=False)
class StoredResponse:
    """All in JSON, whose size is known. Items are by id, in order."""

    id: str
    previous_id: str | None
    reply: bytes
    inputs: Mapping[str, bytes]
    outputs: Mapping[str, bytes]
    is_continuation: bool = False  # its first text goes on with the message before it
    is_deleted: bool = False

    @cached_property
    def num_bytes(self) -> int:
        parts = (part for items in (self.inputs, self.outputs) for part in (items, *items, *items.values()))
        return _RESPONSE_OVERHEAD_BYTES + sys.getsizeof(self.reply) + sum(map(sys.getsizeof, parts))


class ResponseStore:
    """One API key's. Only the event loop changes it."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    def get(self, response_id: str, field: str) -> StoredResponse:
        if (stored := self._responses.get(response_id)) is None:
            raise NotStoredError(field, response_id)
        return stored

    def chain(self, response_id: str | None, field: str) -> list[StoredResponse]:
        """The response and all that it follows, oldest first."""
        chain = []
        while response_id is not None:
            chain.append(self.get(response_id, field))
            response_id = chain[-1].previous_id
        for stored in chain:
            self._responses.move_to_end(stored.id)
        return chain[::-1]

    def item(self, item_id: str) -> bytes | None:
        request_id = item_id.partition("_")[2].partition("_")[0]
        if (stored := self._responses.get(response_id_of(request_id))) is None:
            return None
        self._responses.move_to_end(stored.id)
        return stored.outputs.get(item_id) or stored.inputs.get(item_id)

    def add(self, stored: StoredResponse, earlier: Sequence[StoredResponse]) -> bool:
        """`earlier` is its chain, which may have been forgotten while it was generated. Returns whether it fits."""
        chain = [each for each in (*earlier, stored) if not each.is_deleted]
        if sum(each.num_bytes for each in chain) > self._max_bytes:
            return False
        for each in reversed(chain):
            if each.id not in self._responses:
                self._responses[each.id] = each
                self.num_bytes += each.num_bytes
            self._responses.move_to_end(each.id)
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= self._responses.popitem(last=False)[1].num_bytes
        return True

    def delete(self, response_id: str, field: str) -> None:
        stored = self.get(response_id, field)
        stored.is_deleted = True
        self.num_bytes -= self._responses.pop(response_id).num_bytes


def store_of(raw_request: Request) -> ResponseStore:
    """The caller's. Each key has an equal share of the bytes, so none can push out another's responses."""
    state = raw_request.app.state
    if not hasattr(state, "response_stores"):
        count = max(1, len(state.keys))
        state.response_stores = [ResponseStore(state.response_store_bytes // count) for _ in range(count)]
    store: ResponseStore = state.response_stores[state.keys.caller(raw_request.headers)]
    return store

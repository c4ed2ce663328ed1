"""What all listeners share to bound their callers: the pace of arrivals, and the bytes that are arriving or unread."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from phalanx_router.api.common.byte_budget import ByteBudget, ByteClaim, StrictByteBudget
from phalanx_router.api.common.pacing import RequestPacer
from phalanx_router.errors import OverloadedError
from phalanx_router.options import RouterOptions

logger = logging.getLogger(__name__)

RECEIVE_SECONDS = 120.0  # for a request to arrive
# Keys of the ASGI scope, by which a connection and its request's handler tell each other what the other cannot see.
REFUSAL = "phalanx.refusal"  # why there is no room for the request
REPLY_SOURCE_BYTES = "phalanx.reply_source_bytes"  # kept until the last piece of the reply is written

_WARNING_SECONDS = 10
_PAYLOADS_RECEIVED_AT_ONCE = 32
_LEAST_RECEIVING_BYTES = 128 << 20


class RepeatedWarning:
    """A flood must not become a flood of log lines. Each line says how often this has happened in all."""

    def __init__(self, message: str) -> None:
        self._message, self._times, self._logged_at = message, 0, -math.inf

    def __call__(self, **fields: str) -> None:
        self._times += 1
        if (now := time.monotonic()) - self._logged_at >= _WARNING_SECONDS:
            self._logged_at = now
            logger.warning(self._message, extra={"times": self._times, **fields})


class Intake:
    def __init__(self, options: RouterOptions) -> None:
        usual = max(_LEAST_RECEIVING_BYTES, _PAYLOADS_RECEIVED_AT_ONCE * options.payload_limit)
        receiving, unread = options.max_receiving_bytes or usual, options.max_unread_bytes
        self._full = f"the server is at its limit of {receiving} bytes of requests arriving (--max-receiving-bytes)"
        self.receiving = StrictByteBudget(receiving, RepeatedWarning(f"{self._full}, and refuses large ones"))
        self._backed_up = f"the server is at its limit of {unread} bytes of unread replies (--max-unread-bytes)"
        self.unread = ByteBudget(unread, RepeatedWarning(f"{self._backed_up}, and disconnects slow readers"))
        self.pacer = RequestPacer()

    def check_unread(self) -> None:
        """A reply that has been paid for is worth more than a new request, unless its reader is slow."""
        if not self.unread.make_room():
            raise OverloadedError(self._backed_up)

    @contextmanager
    def arrival(self, deadline: asyncio.Timeout) -> Iterator[ByteClaim]:
        """Goes around the block of the deadline, which an eviction ends at once, with an OverloadedError."""
        was_evicted = False

        def evict() -> None:
            nonlocal was_evicted
            was_evicted = True
            if not deadline.expired():
                deadline.reschedule(0)

        claim = ByteClaim(evict)
        try:
            yield claim
        except TimeoutError:
            if was_evicted:
                raise OverloadedError(self._full) from None
            raise
        finally:
            self.receiving.release(claim)

"""What logs say about a call that got no answer: the field and the reason, and never the request's own text."""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

import grpc

from phalanx_router.errors import ContextOverflowError, InvalidRequestError, RequestError
from phalanx_router.telemetry.caller_id import as_ascii, caller_id_field
from phalanx_router.telemetry.redaction import redact_field, redact_problem

logger = logging.getLogger("phalanx_router.request")

BURST_LINES = 20
SECONDS_PER_LINE = 1.0
_MAX_REASON_CHARACTERS = 400


def explain(error: Exception, known_names: Collection[str] = ()) -> dict[str, str]:
    """A refusal's `field`, if it has one, and its `reason`."""
    if not isinstance(error, RequestError):
        return {"reason": type(error).__name__}
    if not isinstance(error, InvalidRequestError):
        return {"reason": str(error)[:_MAX_REASON_CHARACTERS]} if str(error) else {}
    field = redact_field(error.field, known_names)
    if isinstance(error, ContextOverflowError):
        asked = f"{error.input_tokens} input and {error.new_tokens} new tokens"
        return {"field": field, "reason": f"{asked} are over the limit of {error.limit}"}
    return {"field": field, "reason": redact_problem(error.problem)}


class BoundedLog:
    """One kind of line that anyone can cause for free. After a burst, a line says how many were left out before it."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._allowance, self._refilled_at = float(BURST_LINES), time.monotonic()
        self._suppressed = 0

    def write(self, headers: Mapping[str, str], route: str, error: RequestError | None = None, **fields: Any) -> None:
        now = time.monotonic()
        self._allowance = min(BURST_LINES, self._allowance + (now - self._refilled_at) / SECONDS_PER_LINE)
        self._refilled_at = now
        if self._allowance < 1:
            self._suppressed += 1
            return
        self._allowance -= 1
        fields = {"route": as_ascii(route), **fields, **caller_id_field(headers)}
        if error is not None:
            fields |= {"outcome": error.outcome, **explain(error)}
        if self._suppressed:
            fields["suppressed"], self._suppressed = self._suppressed, 0
        logger.info(self._message, extra=fields)


UNKNOWN_ROUTES = BoundedLog("unknown route")
MISSING_KEYS = BoundedLog("refused for want of an API key")
OTHER_REFUSALS = BoundedLog("call refused")  # of those that run no model, such as tokenizing, and have no other line


class UnknownMethodLogger(grpc.GenericRpcHandler):
    """Add it last. It takes no call, so gRPC still answers UNIMPLEMENTED."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        headers = {key: value for key, value in handler_call_details.invocation_metadata if isinstance(value, str)}
        UNKNOWN_ROUTES.write(headers, handler_call_details.method)

"""Anthropic's Messages API."""

from phalanx_router.api.anthropic import routes
from phalanx_router.api.anthropic.bodies import CountTokensBody, MessagesBody
from phalanx_router.api.anthropic.errors import ERRORS
from phalanx_router.api.common.protocol import ApiProtocol

PROTOCOL = ApiProtocol(
    name="anthropic",
    router=routes.router,
    bodies=(MessagesBody, CountTokensBody),
    errors=ERRORS,
    claimed_paths="(?s)/v1/messages(/.*)?",
)

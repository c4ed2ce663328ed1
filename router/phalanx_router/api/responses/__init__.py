"""OpenAI's Responses API."""

from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.responses import routes
from phalanx_router.api.responses.bodies import ResponseBody
from phalanx_router.api.responses.errors import ERRORS

PROTOCOL = ApiProtocol(name="responses", router=routes.router, bodies=(ResponseBody,), errors=ERRORS)

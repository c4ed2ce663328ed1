"""DJL Serving with its LMI handlers, and the routes that SageMaker calls."""

from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.djl import replies, routes
from phalanx_router.api.djl.bodies import LmiBody
from phalanx_router.api.djl.management import LoadBody

PROTOCOL = ApiProtocol(
    name="djl",
    router=routes.router,
    bodies=(LmiBody, LoadBody),
    errors=ErrorFormat(replies.error_response, replies.failed_line),
)

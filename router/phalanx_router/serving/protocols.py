"""The list of protocols that the server speaks. A new one is a package in `api` and an entry here."""

from phalanx_router.api import (
    anthropic,
    cohere,
    djl,
    jetstream,
    kserve,
    monitoring,
    native,
    openai,
    playground,
    responses,
    tei,
    tfserving,
    tgi,
)
from phalanx_router.api.common.protocol import Protocols

PROTOCOLS = Protocols(
    monitoring.PROTOCOL,
    native.PROTOCOL,
    tgi.PROTOCOL,
    tei.PROTOCOL,
    cohere.PROTOCOL,
    tfserving.PROTOCOL,
    responses.PROTOCOL,
    anthropic.PROTOCOL,
    openai.PROTOCOL,  # it claims all of /v1, and its /v1/models/NAME would match TF-Serving's routes
    djl.PROTOCOL,
    jetstream.PROTOCOL,
    kserve.PROTOCOL,
    playground.PROTOCOL,
)

"""The playground: a page for trying the model in a browser."""

from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from phalanx_router.api.common.protocol import ApiProtocol

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)

router = APIRouter(tags=["Server"])


@router.get("/playground", response_class=HTMLResponse)
def playground() -> Response:
    """A page for trying the model in a browser."""
    page = resources.files(__package__).joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})


PROTOCOL = ApiProtocol(name="playground", router=router)

"""The pages for browsers: the playground, which is for trying the model, and /docs.

The playground's files are the same on every server, so they need no key. The page asks for one, and sends it with
the requests that tell it about the server.
"""

from collections.abc import Awaitable, Callable
from importlib import resources
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html
from fastapi.responses import HTMLResponse

from phalanx_router.api.common.protocol import ApiProtocol

_HOME = "/playground"
_FILES = resources.files(__package__)
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PLAYGROUND_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; connect-src 'self'; script-src 'self'; style-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    ),
    "cache-control": "no-cache",  # or an upgrade could mix old modules with new ones
}
_ASSETS = {
    f"{_HOME}/{file.name}": file for file in (_FILES / "static").iterdir() if file.name.endswith((".css", ".js"))
}


def _serving(file: Traversable, headers: dict[str, str]) -> Callable[[], Awaitable[Response]]:
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.name.rpartition(".")[2]]

    async def serve() -> Response:
        return Response(content, headers=headers, media_type=media_type)

    return serve


router = APIRouter(tags=["Server"])
router.add_api_route(
    _HOME,
    _serving(_FILES / "static" / "index.html", _PLAYGROUND_HEADERS),
    name="playground",
    description="A page for trying the model in a browser.",
    response_class=HTMLResponse,
)
for _path, _file in _ASSETS.items():
    router.add_api_route(_path, _serving(_file, _PLAYGROUND_HEADERS), include_in_schema=False)
for _path, _page in {
    "/docs": _serving(_FILES / "docs.html", {}),
    "/docs/oauth2-redirect": get_swagger_ui_oauth2_redirect_html,
}.items():
    router.add_api_route(_path, _page, methods=["GET", "HEAD"], include_in_schema=False)

PROTOCOL = ApiProtocol(name="playground", router=router, open_paths=(_HOME, *_ASSETS), home_page=_HOME)

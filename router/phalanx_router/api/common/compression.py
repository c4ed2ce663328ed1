"""gzip and deflate for HTTP bodies, in both directions."""

import asyncio
import gzip
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Response

from phalanx_router.api.common.exchange import BaseExchange
from phalanx_router.api.common.http import too_large
from phalanx_router.errors import InvalidRequestError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FASTEST = 1
_COMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}


async def read_decompressed(exchange: BaseExchange[Any]) -> bytes:
    raw_request = exchange.raw_request
    body, encoding = await exchange.read_bytes(), raw_request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in _COMPRESSORS:
        raise InvalidRequestError("Content-Encoding", "must be gzip or deflate")
    return await asyncio.to_thread(_decompressed, body, encoding, raw_request.app.state.payload_limit)


def _decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequestError("body", f"is not valid {encoding}: {error}") from None
    if len(body) > limit:
        raise too_large(limit)
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidRequestError("body", f"must be one whole {encoding} stream")
    return body


def compressed_response(
    request_headers: Mapping[str, str], content: bytes, media_type: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Compressed if the caller accepts that."""
    offers = request_headers.get("accept-encoding", "").lower().replace(" ", "").split(",")
    accepted = [offer.partition(";")[0] for offer in offers if not offer.rstrip("0.").endswith(";q=")]
    if encoding := next((name for name in _COMPRESSORS if name in accepted), None):
        content, headers = _COMPRESSORS[encoding](content, _FASTEST), {**(headers or {}), "content-encoding": encoding}
    return Response(content, 200, headers, media_type)

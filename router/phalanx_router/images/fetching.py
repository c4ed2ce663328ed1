"""Fetches the images that a chat names by URL, from the hosts that --allowed-image-hosts lists and from no others."""

import asyncio
import re
from dataclasses import replace
from fnmatch import fnmatchcase

import aiohttp
from yarl import URL

from phalanx_router.chat.types import Chat, ImagePart
from phalanx_router.images.reading import refusal, too_many_bytes
from phalanx_router.options import LanguageModelOptions

FETCH_SECONDS = 10  # for all of a request's images
MOST_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
# A resolver reads only up to a NUL, so it might not look up the name that a pattern has matched.
_HOST = re.compile(r"[a-z0-9._-]+|\[[a-f0-9:.]+\]")


def is_remote(part: ImagePart) -> bool:
    return isinstance(part.source, str) and part.source[:8].lower().startswith(("http://", "https://"))


async def with_fetched_images(chat: Chat, options: LanguageModelOptions) -> Chat:
    numbers = {part.source: number for number, part in enumerate(chat.images, 1) if is_remote(part)}
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        fetcher = _Fetcher(session, options)
        tasks = [asyncio.create_task(fetcher.fetch(str(url), number)) for url, number in numbers.items()]
        try:
            files = dict(zip(numbers, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    return chat.with_images(lambda part: replace(part, source=files[part.source]) if is_remote(part) else part)


class _Fetcher:
    def __init__(self, session: aiohttp.ClientSession, options: LanguageModelOptions) -> None:
        self._session, self._options, self._received_bytes = session, options, 0

    async def fetch(self, url: str, number: int) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._follow(URL(url), number)
        except TimeoutError:
            raise refusal(number, f"did not arrive within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise refusal(number, f"could not be fetched: {type(error).__name__}") from error

    async def _follow(self, url: URL, number: int) -> bytes:
        for _ in range(1 + MOST_REDIRECTS):
            if not self._is_allowed(url):
                raise refusal(number, "is on a host that --allowed-image-hosts does not list; send it as a data URL")
            async with self._session.get(url, allow_redirects=False) as reply:
                if reply.status in _REDIRECTS:
                    url = url.join(URL(reply.headers.get("Location", "")))
                    continue
                if reply.status != 200:
                    raise refusal(number, f"could not be fetched: status {reply.status}")
                pieces = []
                async for piece in reply.content.iter_chunked(1 << 16):
                    self._received_bytes += len(piece)
                    if self._received_bytes > self._options.max_image_bytes:
                        raise too_many_bytes(self._options)
                    pieces.append(piece)
                return b"".join(pieces)
        raise refusal(number, f"is behind more than {MOST_REDIRECTS} redirects")

    def _is_allowed(self, url: URL) -> bool:
        """An entry without a port allows only the scheme's own."""
        if url.scheme not in ("http", "https") or not _HOST.fullmatch(host := url.host_subcomponent or ""):
            return False
        names = [f"{host}:{url.port}", *[host] * url.is_default_port()]
        listed = [each.strip().lower() for entry in self._options.allowed_image_hosts for each in entry.split(",")]
        patterns = [each.replace("[", "[[]") for each in listed]  # an IPv6 address is no set of characters
        return any(
            fnmatchcase(name, each) and name.count(":") == each.count(":") for name in names for each in patterns
        )

"""Images at URLs. Every URL here is on a loopback server that the test starts."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from yarl import URL

from phalanx import PhalanxError
from phalanx_router.chat.types import Chat, ChatMessage, ImagePart
from phalanx_router.errors import InvalidRequestError
from phalanx_router.images import fetching
from phalanx_router.options import LanguageModelOptions
from tests.support.images import file_of, picture
from tests.support.options import options

FILE = file_of(picture())


@pytest.fixture
async def sites():
    """Two servers, each with the paths that it has been asked for."""

    def site():
        async def answer(request):
            asked.append(request.path)
            match request.path.split("/")[1:]:
                case ["image"] | ["hops", "0"]:
                    return web.Response(body=FILE)
                case ["hops", count]:
                    raise web.HTTPFound(str(int(count) - 1))
                case ["to"]:
                    raise web.HTTPFound(request.query["url"])
                case ["endless" | "stalled" as kind]:
                    await (reply := web.StreamResponse()).prepare(request)
                    while kind == "endless":
                        await reply.write(bytes(1 << 16))
                    await asyncio.Event().wait()
            raise web.HTTPNotFound

        app, asked = web.Application(), []
        app.router.add_get("/{path:.*}", answer)
        return LoopbackServer(app, host="127.0.0.1"), asked

    (one, asked_one), (other, asked_other) = site(), site()
    async with one, other:
        yield [
            SimpleNamespace(host=f"127.0.0.1:{server.port}", url=f"http://127.0.0.1:{server.port}", asked=asked)
            for server, asked in ((one, asked_one), (other, asked_other))
        ]


def allowing(*hosts, **settings):
    return options(LanguageModelOptions, master_shard_uds_path=["unused"], allowed_image_hosts=hosts, **settings)


async def fetch(chosen, *urls):
    chat = Chat([ChatMessage("user", [ImagePart(url) for url in urls])])
    return [image.source for image in (await fetching.with_fetched_images(chat, chosen)).images]


async def test_a_server_fetches_only_when_told_to(image_router, sites):
    site, _ = sites
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": f"{site.url}/image"}] * 2}]
    async with image_router() as router:
        with pytest.raises(PhalanxError, match="--allowed-image-hosts does not list"):
            await router.client.generate(chat)
    async with image_router(allowed_image_hosts=[site.host], max_images=2) as router:
        with pytest.raises(PhalanxError, match="may have 2 images"):
            await router.client.generate(chat * 2)
        assert not site.asked
        reply = await router.client.generate(chat, max_new_tokens=1)
        assert (site.asked, router.shard.files) == (["/image"], [FILE])
        assert len(await router.client.tokenize(chat)) == reply.summary.usage.input_tokens


async def test_every_hop_must_be_listed_with_its_port(sites):
    site, other = sites
    for hosts, url in [
        (["127.0.0.1"], f"{other.url}/image"),
        (["*"], f"{other.url}/image"),
        ([site.host], f"{other.url}/image"),
        ([site.host], f"http://{site.host}@{other.host}/image"),
        ([site.host], f"{site.url}/to?url={other.url}/image"),
        ([site.host], f"{site.url}/to?url=ftp://{site.host}/image"),
    ]:
        with pytest.raises(InvalidRequestError, match="does not list"):
            await fetch(allowing(*hosts), url)
    assert not other.asked
    assert await fetch(allowing(f"{site.host}, {other.host}"), f"{site.url}/to?url={other.url}/image") == [FILE]


@pytest.mark.parametrize(
    ("entry", "url", "is_allowed"),
    [
        ("A.test", "https://a.TEST/", True),
        ("a.test", "https://a.test:80/", False),
        ("a.test:443", "https://a.test/", True),
        ("*.a.test", "http://b.a.test/", True),
        ("*.a.test", "http://ba.test/", False),
        ("*.a.test", "http://b.test/.a.test", False),
        ("*.a.test", "http://b.test\0.a.test/", False),
        ("*.a.test", "http://b.test .a.test/", False),
        ("*.a.test", "http://bü_c.a.test/", True),
        ("[::1]:81", "http://[::1]:81/", True),
        ("*", "http:///a", False),
    ],
)
def test_how_entries_match(entry, url, is_allowed):
    assert fetching._Fetcher(None, allowing(entry))._is_allowed(URL(url)) == is_allowed


async def test_redirects_size_and_time_are_bounded(sites, monkeypatch):
    site, _ = sites
    chosen = allowing(site.host, max_image_bytes=len(FILE))
    assert await fetch(chosen, f"{site.url}/hops/3") == [FILE]
    for paths, problem in [
        (["hops/4"], "more than 3 redirects"),
        (["missing"], "status 404"),
        (["endless"], "--max-image-bytes"),
        (["image", "hops/0"], "--max-image-bytes"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            await fetch(chosen, *(f"{site.url}/{path}" for path in paths))
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match="did not arrive within"):
        await fetch(chosen, f"{site.url}/stalled")

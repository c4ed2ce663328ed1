"""What a connection does beneath the routes: offers of other protocols, and counting what its caller has not read."""

import json
import socket
import ssl

import pytest
import trustme

from phalanx_router.api.common import byte_budget
from phalanx_router.serving.http_protocol import BoundedHttpProtocol
from tests.support.fake_shard import eventually, fake_router
from tests.support.slow_callers import connect, post, status_of

MB = 1 << 20


@pytest.fixture
def claimed(monkeypatch):
    """The sizes of the unread replies. The kernel takes little of them."""
    sizes, resize, made = [], byte_budget.ByteBudget.resize, BoundedHttpProtocol.connection_made

    def note(budget, claim, size):
        if type(budget) is byte_budget.ByteBudget:
            sizes.append(size)
        resize(budget, claim, size)

    def with_small_buffer(protocol, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        made(protocol, transport)

    monkeypatch.setattr(byte_budget.ByteBudget, "resize", note)
    monkeypatch.setattr(BoundedHttpProtocol, "connection_made", with_small_buffer)
    return sizes


@pytest.mark.parametrize("last", ["", ", close"])
async def test_an_offer_of_http_2_is_declined_and_the_body_is_read(router, last, caplog):
    def offering(connection):
        headers = f"connection: Upgrade, HTTP2-Settings{connection}\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
        return post("/v1/completions", {"prompt": [5], "max_tokens": 1}, headers=headers)

    reader, writer = await connect(router.ports["port"])
    writer.write(offering("") + offering(last)[:-5])
    assert await status_of(reader) == 200
    await reader.readuntil(b"}}}")
    writer.write(offering(last)[-5:])
    assert await status_of(reader) == 200 and "pgrade" not in caplog.text
    writer.close()


async def test_a_whole_reply_counts_as_unread_over_tls_too(tokenizer_directory, tmp_path, claimed):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    async with fake_router(tokenizer_directory, tls_cert=pem, tls_key=pem) as router:
        reader, writer = await connect(router.ports["port"], receive_buffer=1 << 16)
        await writer.start_tls(context, server_hostname="127.0.0.1")
        body = {"id": "a" * 3 * MB, "text_input": "a", "max_tokens": 1}  # the id comes back
        writer.write(post("/v2/models/fake/generate", body, headers="connection: close\r\n"))
        await eventually(lambda: max(claimed, default=0) > 3 * MB)
        assert json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["id"] == body["id"]
        writer.close()


@pytest.mark.parametrize("path", ["/tokenize", "/chat_tokenize"])
async def test_the_tokens_behind_an_unread_reply_count(router, claimed, path):
    text = "\0" * 30_000  # a token each
    body = {"inputs": text} if path == "/tokenize" else {"messages": [{"role": "user", "content": text}]}
    reader, writer = await connect(router.ports["port"], receive_buffer=1 << 16)
    writer.write(post(path, body))
    assert await status_of(reader) == 200
    await eventually(lambda: claimed)
    assert claimed[0] > 200 * len(text)
    writer.transport.abort()

"""The two things that uvicorn has no setting for. These fail if a release of it ignores how they are done."""

import signal

from uvicorn.protocols.http import httptools_impl

from tests.support.fake_shard import fake_router


async def test_the_reason_phrase_comes_from_the_table_that_is_edited(router, monkeypatch):
    assert (await router.http.post("/generate", json={})).reason_phrase == "Unprocessable Entity"
    # Before Python 3.13 those are uvicorn's own words too, so they alone would prove nothing.
    monkeypatch.setitem(httptools_impl.STATUS_LINE, 422, b"HTTP/1.1 422 Other Words\r\n")
    assert (await router.http.post("/generate", json={})).reason_phrase == "Other Words"


async def test_the_http_server_takes_no_signals(tokenizer_directory):
    before = signal.getsignal(signal.SIGTERM)
    async with fake_router(tokenizer_directory) as router:
        assert (await router.http.get("/livez")).is_success
        assert signal.getsignal(signal.SIGTERM) is before

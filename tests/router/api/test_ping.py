"""SageMaker gives /ping 2 s, and a test prefill may take 10."""

import asyncio

from phalanx_router.api.monitoring import routes
from phalanx_router.engine import engine
from tests.support.fake_shard import eventually, fake_router


def hold_the_next_probe(router):
    router.shards[0].holds_probes = True
    router.shards[0].gate.clear()
    router.model.replicas.engines[0].liveness.doubt()


async def test_a_slow_probe_holds_up_readyz_and_not_ping(tokenizer_directory, monkeypatch):
    assert routes._PING_WAIT_SECONDS < 2
    monkeypatch.setattr(routes, "_PING_WAIT_SECONDS", 0.01)
    async with fake_router(tokenizer_directory) as router:
        hold_the_next_probe(router)
        readyz = asyncio.create_task(router.http.get("/readyz"))
        assert ((await router.http.get("/ping")).status_code, readyz.done()) == (200, False)
        router.shards[0].gate.set()
        assert (await readyz).status_code == 200


async def test_pings_alone_find_a_hung_probe(tokenizer_directory, monkeypatch):
    monkeypatch.setattr(routes, "_PING_WAIT_SECONDS", 0.02)
    monkeypatch.setattr(engine, "_HEALTH_WAIT_SECONDS", 0.2)
    async with fake_router(tokenizer_directory) as router, asyncio.timeout(30):
        hold_the_next_probe(router)
        while (await router.http.get("/ping")).status_code == 200:
            pass
        assert router.model.replicas.engines[0].is_up
        router.shards[0].gate.set()
        await eventually(lambda: not router.model.replicas.engines[0].liveness.is_probe_due)
        assert (await router.http.get("/ping")).status_code == 200

"""Encoding as the router meets it, over fake shards, whose tokens depend on the images' files."""

import asyncio
from unittest.mock import Mock

import pytest

from phalanx import PhalanxError
from tests.support.fake_shard import continuation, eventually, ids_of, start
from tests.support.images import file_of, picture, user

RED, BLUE = (file_of(picture(300, 300, colour)) for colour in ("red", "blue"))  # 100 tokens each
TEXT = [10, 11, 12]


@pytest.fixture
async def router(image_router):
    async with image_router() as router:
        yield router


def ask(router, *parts, count=20):
    return start(router, [user(*parts)], count, ignore_eos=True)


async def while_encoding(router, *parts):
    router.shard.image_gate.clear()
    sent, asked = len(router.shard.files), ask(router, *parts)
    await eventually(lambda: len(router.shard.files) > sent)
    return asked


async def crash(router):
    """With another request's step."""
    before = len(router.supervision.causes)
    router.shards[1].crashes_on = lambda _: len(router.supervision.causes) == before
    await start(router, TEXT, 1)


async def test_the_cache_tells_images_apart_and_none_is_sent_twice(image_router):
    async with image_router(max_idle_blocks=100) as router:
        red, blue, again = [await ask(router, file, "What is it?") for file in (RED, BLUE, RED)]
        assert [reply.summary.usage.cached_input_tokens for reply in (red, blue, again)] == [0, 0, 128]
        assert ids_of(red) == ids_of(again) != ids_of(blue)
        await ask(router, BLUE, RED, BLUE)
        assert router.shard.files == [RED, BLUE]


async def test_requests_that_wait_for_one_image_send_it_once(router):
    asked = [await while_encoding(router, RED), ask(router, RED), ask(router, "And", RED)]
    await eventually(lambda: len(router.shard.holders) == 3)
    router.shard.image_gate.set()
    await asyncio.gather(*asked)
    assert router.shard.files == [RED]


async def test_holders_are_dropped_however_a_request_ends(router):
    await ask(router, RED)
    router.shard.last_step = len(router.shard.steps) + 3
    running = ask(router, RED, count=500)
    await eventually(lambda: not router.shard.gate.is_set())
    waiting = await while_encoding(router, BLUE)
    assert len(router.shard.holders) == 2
    running.cancel()
    waiting.cancel()
    await eventually(lambda: not router.scheduler.has_work)
    router.shard.image_error = "out of memory"
    router.shard.gate.set()
    router.shard.image_gate.set()
    with pytest.raises(PhalanxError, match=r"INTERNAL: .*could not be encoded: out of memory"):
        await ask(router, BLUE)
    await start(router, TEXT, 1)  # they go with the next step
    assert not router.shard.holders and not router.scheduler.pool.num_held


async def test_waiting_for_an_image_holds_up_nobody_and_plans_no_steps(router):
    await ask(router, BLUE)
    waiting = await while_encoding(router, RED)
    assert ids_of(await start(router, TEXT, 5)) == continuation(TEXT, 5)
    await ask(router, "Encoded before:", BLUE)
    router.scheduler.plan = Mock(wraps=router.scheduler.plan)
    for _ in range(20):
        await router.client.info()
    assert router.scheduler.plan.call_count <= 2 and await router.is_healthy() and not waiting.done()
    router.shard.image_gate.set()
    assert len(ids_of(await waiting)) == 20


async def test_an_answer_outlives_shards_that_die_during_or_after_encoding(router):
    asked = await while_encoding(router, RED, BLUE)
    await crash(router)
    router.shard.image_gate.set()
    first = await asked
    length = first.summary.usage.input_tokens + 10
    router.shards[1].crashes_on = lambda each: len(each.token_ids) == length and len(router.supervision.causes) == 1
    assert ids_of(await ask(router, RED, BLUE)) == ids_of(first) == ids_of(await ask(router, RED, BLUE))
    assert router.shard.files == [RED, RED, BLUE, RED, BLUE]


async def test_an_image_that_is_being_encoded_at_three_crashes_fails(router):
    asked = await while_encoding(router, RED)
    for count in (1, 2, 3):
        await eventually(lambda count=count: len(router.shard.files) == count)
        await crash(router)
    with pytest.raises(PhalanxError, match="encoding an image crashed the shards 3 times"):
        await asked


async def test_an_idle_replica_does_not_make_encoding_start_over(image_router):
    """A shared prefix keeps the request on the busy replica, whose queue is placed again after every step."""
    async with image_router(num_replicas=2, max_idle_blocks=100) as router:
        firsts, common = router.shards[::2], "The same long start. " * 5
        for shard in firsts:
            shard.last_step = 10
            shard.image_gate.clear()
        running = ask(router, common, count=40)
        await eventually(lambda: not all(shard.gate.is_set() for shard in firsts))
        waiting = ask(router, common, RED)
        await eventually(lambda: any(shard.files for shard in firsts))
        for shard in firsts:
            shard.gate.set()
        await running
        for shard in firsts:
            shard.image_gate.set()
        await waiting
        assert sum(len(shard.files) for shard in firsts) == 1


async def test_a_long_queue_holds_features_for_only_its_first_few(router):
    asked = [await while_encoding(router, RED)]
    asked += [ask(router, file_of(picture(301 + index, 300)), count=2) for index in range(9)]
    await eventually(lambda: len(router.scheduler.waiting) == 10 and len(router.shard.holders) >= 4)
    assert len(router.shard.holders) == 4
    router.shard.image_gate.set()
    await asyncio.gather(*asked)
    assert len(router.shard.files) == 10

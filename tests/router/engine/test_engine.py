"""The router's queue, liveness and cancellation, through gRPC, over fake shards."""

import asyncio
import gc
import random

import grpc
import psutil
import pytest

from phalanx import PhalanxError
from tests.support.fake_shard import continuation, eventually, fake_router, ids_of, start, total


async def code_of(awaitable):
    with pytest.raises(PhalanxError) as caught:
        await awaitable
    return caught.value.code


async def test_every_rank_gets_the_same_steps_and_each_sequence_once(router):
    prompts = [[10 + index] * (40 * index + 1) for index in range(8)]
    replies = await asyncio.gather(*(start(router, prompt, 50) for prompt in prompts))
    assert [ids_of(reply) for reply in replies] == [continuation(prompt, 50) for prompt in prompts]
    assert [step.admissions for step in router.shards[0].steps] == [step.admissions for step in router.shards[1].steps]
    assert sum(len(step.admitted) for step in router.shard.steps) == 8 + router.shard.probes
    assert router.model.info.max_batch_total_tokens == (200 - 3) * 32  # the smaller rank's


async def test_preemption_is_invisible(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_blocks=3 + 6, max_batch_prefill_tokens=9) as router:
        before = total("phalanx_preemptions_total")
        prompts = [[10 + index] * 30 for index in range(6)]
        replies = await asyncio.gather(*(start(router, prompt, 90, prompt_logprobs=True) for prompt in prompts))
        assert total("phalanx_preemptions_total") > before
        for prompt, reply in zip(prompts, replies, strict=True):
            assert ids_of(reply) == continuation(prompt, 90)
            assert [token.logprob for token in reply.summary.prompt_tokens] == list(range(0, -30, -1))


async def test_a_full_queue_refuses_at_once_and_health_stays_good(tokenizer_directory):
    settings = {"max_concurrent_requests": 4, "max_batch_size": 1, "liveness_interval": 0}
    async with fake_router(tokenizer_directory, **settings) as router:
        router.shard.gate.clear()
        tasks = [start(router, [5], 100) for _ in range(4)]
        await eventually(lambda: len(router.scheduler.waiting) == 3 and router.scheduler.running)
        assert await code_of(start(router, [5], 1)) == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert await router.is_healthy()
        router.shard.gate.set()
        while not all(task.done() for task in tasks):
            assert await router.is_healthy()
        assert [ids_of(await task) for task in tasks] == [continuation([5], 100)] * 4


async def test_a_probe_runs_before_every_batch_at_interval_zero(tokenizer_directory):
    async with fake_router(tokenizer_directory, liveness_interval=0, run_ahead="off") as router:
        await start(router, [5], 3)
        assert [step.admissions == [0] for step in router.shard.steps] == [True] + [True, False] * 3
        assert router.shard.steps[0].admitted[0].blocks == [1, 2]
        assert router.shard.steps[0].token_counts[0] > 32


async def test_a_finite_step_is_proof_enough_and_a_failed_one_is_not(router):
    await start(router, [5], 20)
    assert await router.is_healthy()
    assert router.shard.probes == 1
    router.shard.poison = 66
    healthy, poisoned = start(router, [5], 50), start(router, [66] * 100, 5)
    assert await code_of(poisoned) == grpc.StatusCode.INTERNAL
    assert ids_of(await healthy) == continuation([5], 50)
    assert await router.is_healthy()
    assert router.shard.probes == 2
    router.shard.poison = None
    assert (await start(router, [66] * 100, 1)).summary.usage.cached_input_tokens == 0


@pytest.mark.parametrize("how", ["cancel", "deadline", "close stream"])
async def test_leaving_frees_every_choice_by_the_next_step(tokenizer_directory, how):
    async with fake_router(tokenizer_directory, max_batch_size=1) as router:
        router.shard.gate.clear()
        if how == "close stream":
            task = asyncio.create_task(anext(router.client.generate_stream([5] * 600)))
        else:
            task = start(router, [5] * 600, 100, best_of=2, temperature=1, timeout=2 if how == "deadline" else None)
        await eventually(lambda: len(router.shard.steps) == 2)
        if how == "deadline":
            assert await code_of(task) == grpc.StatusCode.DEADLINE_EXCEEDED
        task.cancel()
        await eventually(lambda: not router.scheduler.has_work)
        assert router.scheduler.pool.num_held == 0
        router.shard.gate.set()
        assert ids_of(await start(router, [6], 1)) == continuation([6], 1)
        assert [list(step.released) for step in router.shard.steps[2:]] == [router.shard.steps[1].admissions]


async def test_draining_finishes_running_requests_and_refuses_new_ones(router):
    router.shard.gate.clear()
    task = start(router, [5], 10)
    await eventually(lambda: router.scheduler.running)
    draining = asyncio.create_task(router.registry.drain())
    assert await code_of(start(router, [5], 1)) == grpc.StatusCode.UNAVAILABLE
    assert not await router.is_healthy()
    assert not draining.done()
    router.shard.gate.set()
    await draining
    assert ids_of(await task) == continuation([5], 10)


async def test_mixed_endings_leave_nothing_behind(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_blocks=20, max_concurrent_requests=12) as router:
        rng, router.shard.poison = random.Random(0), 66

        async def caller():
            for _ in range(60):
                prompt, count = [rng.choice([5, 6, 7, 66, 9999])] * rng.randint(1, 90), rng.randint(1, 6)
                try:
                    reply = await start(router, prompt, count, timeout=rng.choice([None, rng.random() / 30]))
                except PhalanxError:
                    continue
                assert ids_of(reply) == continuation(prompt, count)

        await start(router, [5], 1)
        gc.collect()
        tasks, descriptors = len(asyncio.all_tasks()), psutil.Process().num_fds()
        await asyncio.gather(*(caller() for _ in range(16)))
        await eventually(lambda: total("phalanx_requests_in_flight") == 0 and len(asyncio.all_tasks()) <= tasks)
        assert total("phalanx_requests_received_total") == total("phalanx_requests_ended_total")
        assert (router.scheduler.pool.num_held, router.scheduler.has_work) == (0, False)
        assert psutil.Process().num_fds() <= descriptors
        await asyncio.gather(*(start(router, [5], 1) for _ in range(12)))


async def test_running_ahead_sends_a_step_before_the_last_has_come_back(tokenizer_directory):
    async with fake_router(tokenizer_directory, run_ahead="on") as router:
        router.shards[1].gate.clear()
        task = start(router, [5], 10)
        await eventually(lambda: len(router.shard.steps) == 1 + 2)
        router.shards[1].gate.set()
        assert ids_of(await task) == continuation([5], 10)
        assert len(router.shard.steps) == 1 + 10  # and none past the limit


async def test_a_failed_step_is_followed_by_a_probe_when_running_ahead(tokenizer_directory):
    async with fake_router(tokenizer_directory, run_ahead="on") as router:
        router.shard.poison = 66
        healthy, poisoned = start(router, [5], 50), start(router, [66] * 100, 5)
        assert await code_of(poisoned) == grpc.StatusCode.INTERNAL
        assert ids_of(await healthy) == continuation([5], 50)
        assert await router.is_healthy()
        assert router.shard.probes > 1


async def test_by_default_a_cpu_runs_ahead_of_decodes_only(router):
    router.shards[1].gate.clear()
    task = start(router, [5], 1000)
    await eventually(lambda: len(router.shard.steps) == 1 + 1)
    assert await router.is_healthy()  # which gives the engine time to send more
    assert len(router.shard.steps) == 1 + 1
    router.shards[1].gate.set()
    await eventually(lambda: len(router.shard.steps) > 5)
    router.shards[1].gate.clear()
    await eventually(lambda: len(router.shard.steps) == len(router.shards[1].steps) + 1)
    task.cancel()


@pytest.mark.parametrize(("settings", "idle_blocks"), [({}, 3), ({"prefix_cache_tokens": 160}, 5)])
async def test_the_prefix_cache_keeps_what_the_shards_advise_unless_told(tokenizer_directory, settings, idle_blocks):
    async with fake_router(tokenizer_directory, max_idle_blocks=3, **settings) as router:
        await start(router, [5] * 300, 1)
        assert router.scheduler.pool.num_idle == idle_blocks
        assert (await start(router, [5] * 300, 1)).summary.usage.cached_input_tokens == 32 * idle_blocks

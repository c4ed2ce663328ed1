import asyncio

import numpy as np
import pytest
from prometheus_client import REGISTRY

from phalanx.internal.tensors import BYTES
from phalanx_router import errors
from phalanx_router.tensor_models.request import TensorRequest
from tests.support.fake_shard import eventually
from tests.support.tensor_models import write_config, write_echo, write_onnx
from tests.support.tensor_router import tensor_router


def ask(router, *ids, **options):
    return asyncio.create_task(router.infer("lookup", ids=list(ids), **options))


def answer(*ids):
    return {"values": (10 * np.array(ids)).tolist()}


async def occupy(router):
    """Holds the worker of `lookup` in a batch until `may_run` is set."""
    router.host.may_run.clear()
    router.host.batches.clear()
    first = ask(router, [0])
    await eventually(lambda: router.host.batches)
    return first


async def behind_one(router, *requests):
    first = await occupy(router)
    tasks = [ask(router, *ids) for ids in requests]
    await asyncio.sleep(0)
    router.host.may_run.set()
    assert await first == answer([0])
    return await asyncio.gather(*tasks, return_exceptions=True)


def shapes(router):
    return [batch["ids"].shape for batch in router.host.batches]


def counted(outcome):
    labels = {"model": "lookup", "version": "1", "outcome": outcome}
    return REGISTRY.get_sample_value("phalanx_tensor_requests_total", labels)


async def configure(router, root, **keys):
    write_config(root / "lookup", **keys)
    await router.poll()


async def test_requests_merge_only_with_their_like_and_up_to_the_size(router, root):
    await configure(router, root, max_batch_size=3)
    requests = [[[1]], [[1, 2]], [[2], [3]], [[3, 0]], [[3]], [[1]] * 5]
    assert await behind_one(router, *requests) == [answer(*ids) for ids in requests]
    assert shapes(router) == [(1, 1), (3, 1), (2, 2), (1, 1), (5, 1)]
    assert counted("ok") == 7


async def test_an_idle_model_does_not_wait_and_a_busy_one_waits_for_a_full_batch(router, root):
    await configure(router, root, max_batch_size=2, max_wait_ms=1e7, max_queue_ms=2e7)
    first = await occupy(router)
    second = ask(router, [1])
    await asyncio.sleep(0)
    router.host.may_run.set()
    await first
    assert [await ask(router, [2]), await second] == [answer([2]), answer([1])]
    assert shapes(router) == [(1, 1), (2, 1)]


async def test_a_bad_request_fails_alone(router):
    good, bad, other = await behind_one(router, [[1]], [[99]], [[2]])
    assert (good, other) == (answer([1]), answer([2]))
    assert isinstance(bad, errors.InvalidRequestError) and "idx=99" in str(bad)
    assert (counted("ok"), counted("invalid")) == (3, 1)


async def test_each_request_gets_the_outputs_that_it_asked_for(router):
    asked = [router.infer("scale", outputs=names, x=[[1, 2, 3]]) for names in (["y"], ["total"])]
    assert await asyncio.gather(*asked) == [{"y": [[1, 2, 3]]}, {"total": [6]}]
    assert len(router.host.batches) == 1
    with pytest.raises(errors.InvalidRequestError, match="has `z`, but the model's outputs are y, total"):
        await router.infer("scale", outputs=["z"], x=[[1, 2, 3]])


async def test_outputs_that_stop_following_the_batch_end_the_merging(router, root):
    write_onnx(
        root / "positive/1",
        "m (float[N] x) => (float[M] y) <float zero = {0}> { keep = Greater(x, zero) y = Compress(x, keep) }",
    )
    await router.poll()
    assert router.model("positive").find().max_batch_rows == 64
    results = await asyncio.gather(router.infer("positive", x=[-1, 2]), router.infer("positive", x=[3]))
    assert results == [{"y": [2]}, {"y": [3]}]
    assert router.model("positive").find().max_batch_rows == 0


async def test_inputs_that_differ_in_rows_run_alone(router, root):
    write_onnx(root / "add/1", "m (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }")
    await router.poll()
    results = await asyncio.gather(router.infer("add", a=[1], b=[1, 2]), router.infer("add", a=[10, 20], b=[5]))
    assert results == [{"y": [2, 3]}, {"y": [15, 25]}]


async def test_the_queue_is_bounded_and_drops_what_is_too_old_past_its_deadline_or_cancelled(router, root):
    await configure(router, root, max_queue_size=2, max_queue_ms=200)
    first = await occupy(router)
    with pytest.raises(errors.DroppedError, match="deadline"):
        await ask(router, [1], timeout=0.01)
    old, cancelled = ask(router, [2]), ask(router, [3])
    with pytest.raises(errors.OverloadedError, match="2 queued requests"):
        await ask(router, [1])
    cancelled.cancel()
    await asyncio.sleep(0.21)
    router.host.may_run.set()
    with pytest.raises(errors.DroppedError, match="more than 200 ms"):
        await old
    assert (await first, shapes(router)) == (answer([0]), [(1, 1)])
    assert [counted(outcome) for outcome in ("ok", "dropped", "overloaded", "cancelled")] == [1, 2, 1, 1]
    assert REGISTRY.get_sample_value("phalanx_tensor_queued_requests", {"model": "lookup", "version": "1"}) == 0


async def test_a_lost_worker_fails_and_drops_nothing(router, root):
    await configure(router, root, max_queue_ms=200, max_batch_size=1)
    running = await occupy(router)
    router.host.may_load.clear()
    router.host.crash("lookup/1")
    waiting = [ask(router, [index]) for index in range(3)]
    await asyncio.sleep(0.21)
    router.host.may_run.set()
    router.host.may_load.set()
    assert await asyncio.gather(running, *waiting) == [answer([0]), answer([0]), answer([1]), answer([2])]


async def test_a_request_that_crashes_the_worker_fails_alone_and_spends_no_restarts(root):
    async with tensor_router(root, max_restarts=0) as router:
        router.host.crashes_on = lambda inputs: 3 in inputs["ids"]
        good, poison, other = await behind_one(router, [[1]], [[3]], [[2]])
        assert (good, other) == (answer([1]), answer([2]))
        assert "brought down the model's worker each time: it crashed" in str(poison)
        with pytest.raises(errors.InvalidRequestError, match="`inputs` has crashed the model's worker"):
            await ask(router, [3])
        assert await ask(router, [1]) == answer([1])
        assert router.host.started.count("lookup/1") == 4


async def test_a_hung_worker_is_replaced(root):
    async with tensor_router(root, step_timeout=0.5) as router:
        hung = await occupy(router)
        await eventually(lambda: router.host.started.count("lookup/1") == 2)
        router.host.may_run.set()
        assert await hung == answer([0])


async def test_draining_refuses_new_requests_and_answers_the_others(router):
    running = await occupy(router)
    draining = asyncio.create_task(router.registry.drain())
    with pytest.raises(errors.UnavailableError, match="shutting down"):
        await ask(router, [1])
    assert not draining.done() and not await router.registry.is_ready()
    router.host.may_run.set()
    await draining
    assert running.result() == answer([0])


async def test_bad_tensors_are_refused_by_their_declaration_with_what_was_expected(router, root):
    write_echo(root / "strings/1", "string")
    await router.poll()
    for model, name, dtype, shape, message in [
        ("scale", "z", "f4", [1, 3], "has `z`, but the model's inputs are x"),
        ("scale", "x", "f8", [1, 3], "must have the type float32, not float64"),
        ("scale", "x", "f4", [3], r"must have the shape \[any, 3\], not \[3\]"),
        ("scale", "x", "f4", [-1, 3], "must have the shape"),
        ("scale", "x", "f4", [2**62, 3], "more than 4194304 bytes"),
        ("lookup", "ids", "i8", [2**40, 0], "more than 4194304 bytes"),
        ("scale", "x", "f4", [1] * 10_000, "at most 32 axes"),
    ]:
        with pytest.raises(errors.InvalidRequestError, match=message), TensorRequest("test", {}) as call:
            call.use(router.registry, model)
            call.declare(name, np.dtype(dtype), shape)
    with pytest.raises(errors.InvalidRequestError, match="must include `x`"):
        await router.infer("scale")
    with pytest.raises(errors.InvalidRequestError, match="more than 4194304 bytes"):
        await router.infer("strings", x=np.full((1, 5000), np.array(b"a" * 1000, BYTES)))
    assert not router.host.batches

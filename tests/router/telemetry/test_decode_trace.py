import asyncio
from itertools import count

import pytest

from phalanx_router.telemetry import decode_trace
from tests.support.fake_shard import FakeShard, eventually, fake_router, start

SECOND = 10**9


def totals(decode):
    return {name.removeprefix("phalanx.decode."): value for name, value in decode.attributes.items()}


def seconds(decode):
    return {name.removeprefix("seconds."): value for name, value in totals(decode).items() if "seconds." in name}


@pytest.fixture
def clock(monkeypatch):
    """Stands still but for `now += ...`, so that a busy machine cannot make another gap the longest."""

    class Clock:
        now = SECOND

        def time_ns(self):
            return self.now

    monkeypatch.setattr(decode_trace, "time", clock := Clock())
    return clock


def slow_down(router, clock, seconds_of):
    """Steps take so long on the clock."""
    run = router.shard._run

    def timed(step):
        clock.now += seconds_of(step) * SECOND
        return run(step)

    router.shard._run = timed


async def test_a_neighbours_long_prompt_is_named_and_linked(tokenizer_directory, spans, clock):
    async with fake_router(tokenizer_directory, max_batch_prefill_tokens=200, run_ahead="off") as router:
        slow_down(router, clock, lambda step: sum(step.token_counts))
        router.shard.last_step = len(router.shard.steps) + 5
        slowed = start(router, [5], 50)
        await eventually(lambda: not router.shard.gate.is_set())
        neighbour = start(router, [6] * 450, 1)
        await eventually(lambda: router.scheduler.waiting)
        router.shard.gate.set()
        await asyncio.gather(slowed, neighbour)
    slowed, neighbour = await spans.requests(2)
    (decode,), (prefill,) = spans.under(slowed, "decode"), spans.under(neighbour, "prefill")
    assert {name: value for name, value in totals(decode).items() if value} == {
        "steps": 49,
        "shared_prefill_steps": 3,
        "shared_prefill_tokens": 450,
        "mean_batch_sequences": round(52 / 49, 2),
        "max_batch_sequences": 2,
        "longest_gap_seconds": 201,
        "seconds.decode_only": 46,
        "seconds.shared_prefill": 453,
    }
    batches = {batch.context.span_id: batch for batch in spans.under(prefill, "batch")}
    assert {link.context.span_id for link in decode.links} == batches.keys()
    gaps = spans.under(decode, "gap")
    assert [(gap.name, (gap.end_time - gap.start_time) / SECOND) for gap in gaps] == [
        ("gap shared_prefill", length) for length in (201, 201, 51)
    ]
    for gap in gaps:
        assert batches[gap.links[0].context.span_id].attributes.items() <= gap.attributes.items()


async def test_a_neighbour_that_is_not_sampled_is_still_counted(router, spans, clock):
    slow_down(router, clock, lambda step: sum(step.token_counts))
    router.shard.last_step = len(router.shard.steps) + 5
    slowed = start(router, [5], 30)
    await eventually(lambda: not router.shard.gate.is_set())
    neighbour = start(router, [6] * 100, 1, metadata={"traceparent": f"00-{'1' * 32}-{'2' * 16}-00"})
    await eventually(lambda: router.scheduler.waiting)
    router.shard.gate.set()
    await asyncio.gather(slowed, neighbour)
    (request,) = await spans.requests(1)
    (decode,) = spans.under(request, "decode")
    assert totals(decode)["shared_prefill_tokens"] == 100
    assert all(link.context.trace_id == request.context.trace_id for link in decode.links)


@pytest.mark.parametrize(("run_ahead", "replicas", "choices"), [("off", 1, 1), ("on", 1, 1), ("on", 2, 3)])
async def test_the_times_add_up_and_the_spans_are_few(tokenizer_directory, spans, run_ahead, replicas, choices):
    async with fake_router(tokenizer_directory, run_ahead=run_ahead, num_replicas=replicas) as router:
        body = {"prompt": [5], "max_tokens": 100, "n": choices, "temperature": 1}
        assert (await router.http.post("/v1/completions", json=body)).status_code == 200
    (decode,) = spans.under((await spans.requests(1))[0], "decode")
    assert 0.5 < sum(seconds(decode).values()) * SECOND / (decode.end_time - decode.start_time) <= 1.001
    assert 99 <= totals(decode)["steps"] <= 100 * replicas
    assert len(spans.all()) <= 8 + 2 * replicas


async def test_preemption_shows_as_time_out_of_the_batch_and_as_recomputing(tokenizer_directory, spans, clock):
    async with fake_router(tokenizer_directory, num_blocks=3 + 4, run_ahead="off") as router:
        slow_down(router, clock, lambda step: 1)
        await asyncio.gather(*(start(router, [token] * 30, 80) for token in (5, 6)))
    decodes = [spans.under(request, "decode")[0] for request in await spans.requests(2)]
    kept, preempted = sorted(decodes, key=lambda decode: totals(decode)["preemptions"])
    assert (totals(kept)["preemptions"], totals(preempted)["preemptions"]) == (0, 1)
    assert seconds(preempted)["preempted"] > 40
    assert (seconds(preempted)["own_prefill"], seconds(preempted)["between_steps"]) == (1, 0)
    longest = spans.under(preempted, "gap")[0]
    assert longest.name == "gap preempted"
    assert longest.attributes["phalanx.batch.prefill_tokens"] > 60


async def test_a_recovery_is_a_gap(router, spans, clock):
    crashes = count()
    router.shard.crashes_on = lambda sequence: len(sequence.token_ids) == 10 and not next(crashes)
    router.supervision.gate.clear()
    reply = start(router, [5], 20)
    await eventually(lambda: router.supervision.causes)
    clock.now += 7 * SECOND
    router.supervision.gate.set()
    await reply
    (decode,) = spans.under((await spans.requests(1))[0], "decode")
    assert {cause: value for cause, value in seconds(decode).items() if value} == {"recovery": 7}
    assert spans.under(decode, "gap")[0].name == "gap recovery"


async def test_the_step_that_a_caller_gave_up_on_is_reported(tokenizer_directory, spans, clock):
    async with fake_router(tokenizer_directory, run_ahead="off") as router:
        router.shard.last_step = len(router.shard.steps) + 4
        reply = start(router, [5], 20)
        await eventually(lambda: not router.shard.gate.is_set())
        clock.now += 9 * SECOND
        reply.cancel()
        (request,) = await spans.requests(1)
        longest = spans.under(spans.under(request, "decode")[0], "gap")[0]
        assert longest.attributes["phalanx.gap.seconds"] == 9
        assert longest.attributes["phalanx.batch.step"] == router.shard.steps[-1].id
        assert request.attributes["gen_ai.response.finish_reasons"] == ("error",)
        assert request.status.is_unset


async def test_drafts_are_counted(tokenizer_directory, spans):
    async with fake_router(tokenizer_directory, run_ahead="off") as router:

        def with_a_wrong_draft(step):
            result = FakeShard._run(router.shard, step)
            for admission in step.admissions if not step.admitted else ():
                result.drafts[admission].guessed = 2
            return result

        router.shard._run = with_a_wrong_draft
        await start(router, [5], 11)
    counted = totals(spans.under((await spans.requests(1))[0], "decode")[0])
    assert (counted["draft_tokens"], counted["accepted_draft_tokens"]) == (20, 0)


async def test_nothing_is_accounted_when_tracing_is_off(router, monkeypatch):
    monkeypatch.setattr(decode_trace.DecodeTrace, "__init__", None)
    assert len((await start(router, [5], 20)).tokens) == 20

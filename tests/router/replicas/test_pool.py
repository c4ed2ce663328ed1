"""Several replicas behind one router, over fake shards."""

import asyncio
import math

import pytest

from phalanx import PhalanxError
from phalanx.internal import shard_pb2 as pb
from phalanx.internal.control import GroupState
from phalanx.internal.errors import FatalError
from phalanx_router.scheduling.block_tables import BlockTables
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.routing import Routing
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.scheduling.sequence import Sequence
from tests.support.fake_shard import FakeShard, continuation, eventually, fake_router, ids_of, scrape, start


class Placing:
    def __init__(self, by_prefix=True, max_batch_size=100):
        policy = Policy(max_batch_size, 100, 20, prefix_cache=True)
        self.schedulers = [Scheduler(BlockTables(4, BlockPool(range(1, 101), 100)), policy) for _ in range(3)]
        self.routing = Routing(self.schedulers, by_prefix)

    def __call__(self, token_ids, among=(0, 1, 2), **options):
        self.last = Sequence(token_ids, 99, **options)
        place = self.routing.place(self.last, among)
        self.schedulers[place].add(self.last)
        return place


def test_the_longest_prefix_wins_within_one_key_and_adapter():
    place = Placing()
    assert place([1] * 5 + [2] * 8, among=[0]) == 0
    assert place([1] * 9 + [3] * 8, among=[1]) == 1
    assert place([1] * 20) == 1
    assert place([1] * 5 + [2] * 9) == 0
    assert place([1] * 20, caller=1) == 2
    assert place([1] * 20, adapter=1) == 2


def test_a_much_busier_or_full_replica_is_passed_over():
    place = Placing()
    assert [place([1] * 9) for _ in range(10)] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 0]
    place = Placing(max_batch_size=1)
    assert [place([1] * 9) for _ in range(3)] == [0, 1, 2]


def test_a_sequence_that_left_before_it_was_computed_attracts_nothing():
    place = Placing()
    assert place([1] * 9) == 0
    place.schedulers[0].remove(place.last)
    place.routing.forget(place.last)
    assert place([1] * 9) == 1


def test_round_robin_ignores_prefixes_and_skips_what_is_down():
    place = Placing(by_prefix=False)
    assert [place([1] * 9, among=[0, 2]) for _ in range(4)] == [0, 2, 0, 2]


@pytest.fixture
async def pair(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_replicas=2, max_batch_size=4) as router:
        router.engines = router.model.replicas.engines
        yield router


def loads(router):
    return [engine.scheduler.num_sequences for engine in router.engines]


async def test_each_chat_comes_back_to_its_own_replica(pair):
    assert (await pair.client.info()).num_replicas == 2
    chats = [[10 + index] * 70 for index in range(3)]  # an odd number, so that taking turns would miss
    for turn in range(3):
        for chat in chats:
            reply = await start(pair, chat, 30)
            assert reply.summary.usage.cached_input_tokens == (len(chat) - 1) // 32 * 32 * bool(turn)
            chat += ids_of(reply)
    assert all(len(shard.steps) > 90 for shard in pair.shards)


@pytest.mark.parametrize("run_ahead", ["on", "off"])
async def test_streams_move_while_their_replica_is_down(tokenizer_directory, run_ahead):
    async with fake_router(tokenizer_directory, num_replicas=2, run_ahead=run_ahead) as router:
        router.supervision.gate.clear()
        router.shards[1].crashes_on = lambda sequence: len(sequence.token_ids) > 60
        prompts = [[20 + index] * 40 for index in range(6)]
        replies = await asyncio.gather(*(start(router, prompt, 100) for prompt in prompts))
        assert [ids_of(reply) for reply in replies] == [continuation(prompt, 100) for prompt in prompts]
        assert await router.is_healthy()
        samples = await scrape(router)
        assert [samples["phalanx_replica_up", replica] for replica in "01"] == [0, 1]
        assert samples["phalanx_cache_blocks", "held"] == 0


@pytest.mark.parametrize("hangs_in_probe", [False, True])
async def test_a_replica_that_hangs_loses_its_queue_and_gets_no_more_work(pair, monkeypatch, hangs_in_probe):
    prompt, hanging = [5] * 70, pair.engines[0]
    await start(pair, prompt, 1)
    monkeypatch.setattr("phalanx_router.replicas.shard_client._LATE_SECONDS", 0.5)
    pair.shards[0].gate.clear()
    if hangs_in_probe:
        pair.shards[0].holds_probes = True
        hanging.liveness.doubt()
    first = start(pair, prompt, 9)
    await eventually(lambda: hanging.scheduler.running or hanging.shards.is_late)
    for _ in range(2):  # drawn by its prefix, before it is late and after
        assert ids_of(await start(pair, prompt, 9)) == continuation(prompt, 9)
    await eventually(lambda: loads(pair) == [0 if hangs_in_probe else 1, 0])

    place, places = pair.model.replicas._routing.place, []
    monkeypatch.setattr(Routing, "place", lambda _, *given: places.append(place(*given)) or places[-1])
    monkeypatch.setattr("phalanx_router.replicas.shard_client._LATE_SECONDS", 600)
    monkeypatch.setattr(hanging.shards, "prepare_grammar", lambda _: asyncio.Future())
    await asyncio.gather(*(start(pair, prompt, 9) for _ in range(20)))
    assert places == [1] * 20  # each only once, though the other replica may look idle
    assert await pair.model.replicas.prepare_grammar("start: /a/") == ""

    pair.shards[0].gate.set()
    assert ids_of(await first) == continuation(prompt, 9)
    await eventually(lambda: not hanging.shards.is_late)


async def test_streams_leave_a_stalled_replica_and_its_late_tokens_are_dropped(pair, monkeypatch, caplog):
    for name in ("_LATE_SECONDS", "_STALLED_SECONDS"):
        monkeypatch.setattr(f"phalanx_router.replicas.shard_client.{name}", 0.2)
    pair.shards[0].last_step = 6
    assert ids_of(await start(pair, [5], 40)) == continuation([5], 40)
    assert pair.engines[0].shards.is_stalled and "its sequences move to other replicas" in caplog.text
    pair.shards[0].gate.set()
    await eventually(lambda: not pair.engines[0].shards.is_late)
    for first in (6, 7):  # one on each
        assert ids_of(await start(pair, [first], 9)) == continuation([first], 9)
    assert not pair.supervision.causes and pair.engines[0].scheduler.pool.num_held == 0


async def test_a_request_that_hangs_shards_is_moved_only_once(tokenizer_directory, monkeypatch):
    async with fake_router(tokenizer_directory, num_replicas=3) as router:
        for name in ("_LATE_SECONDS", "_STALLED_SECONDS"):
            monkeypatch.setattr(f"phalanx_router.replicas.shard_client.{name}", 0.05)
        for shard in router.shards:
            shard.gate.clear()
        task, engines = start(router, [5], 9), router.model.replicas.engines
        await eventually(lambda: engines[1].shards.is_stalled)
        assert [engine.scheduler.num_sequences for engine in engines] == [0, 1, 0]
        router.shards[2].gate.set()
        router.shards[3].gate.set()
        assert ids_of(await task) == continuation([5], 9)


async def test_news_of_a_lost_host_moves_streams_that_nothing_else_would_end(pair):
    pair.shards[0].gate.clear()
    task = start(pair, [5] * 4, 9)
    await eventually(lambda: pair.engines[0].scheduler.running)
    pair.model.groups[0].note(GroupState(cause="its host is gone"))
    assert ids_of(await task) == continuation([5] * 4, 9)
    assert pair.supervision.causes == ["its host is gone"]


async def test_a_replica_that_comes_back_or_runs_dry_takes_from_the_others_queue(pair):
    address = pair.model.groups[1].state.address
    pair.model.groups[1].note(GroupState(cause="restarting", is_planned=True))
    await eventually(lambda: not pair.engines[1].is_up)
    pair.shards[0].gate.clear()
    tasks = [start(pair, [20 + index] * 4, 9) for index in range(20)]
    await eventually(lambda: loads(pair) == [20, 0])
    pair.model.groups[1].note(GroupState(1, address))
    await eventually(lambda: loads(pair) == [len(pair.engines[0].scheduler.running), 0])
    pair.shards[0].gate.set()
    for index, task in enumerate(tasks):
        assert ids_of(await task) == continuation([20 + index] * 4, 9)


async def test_with_all_down_requests_wait_for_whichever_is_back_first(pair):
    address = pair.model.groups[1].state.address
    for replica in range(2):
        pair.model.groups[replica].note(GroupState(cause="gone"))
    await eventually(lambda: not pair.model.replicas.up)
    assert not await pair.is_healthy()
    task = start(pair, [5], 9)
    await eventually(lambda: loads(pair) == [1, 0])
    pair.model.groups[1].note(GroupState(1, address))
    assert ids_of(await task) == continuation([5], 9)


async def test_a_poisonous_request_is_followed_across_replicas(pair):
    for shard in pair.shards:
        shard.crashes_on = lambda sequence: sequence.token_ids[0] == 66
    tasks = {first: start(pair, [first] * 40, 200) for first in (64, 65, 66, 67)}
    with pytest.raises(PhalanxError, match=r"crashed the shards [34] times"):
        await tasks.pop(66)
    for first, task in tasks.items():
        assert ids_of(await task) == continuation([first] * 40, 200)
    assert len(pair.supervision.explained_crashes) == len(pair.supervision.causes)
    assert set(pair.supervision.explained_crashes) == {0, 1}


@pytest.mark.parametrize(("logprob", "fallbacks"), [(-1.005, []), (-1.1, ["graphs"])])
async def test_a_replica_that_computes_something_else_is_not_used(pair, logprob, fallbacks):
    pair.shards[2].logprob = logprob
    pair.shards[2].info.fallbacks.extend(fallbacks)
    pair.model.groups[1].note(GroupState(1, pair.model.groups[1].state.address))
    await eventually(lambda: any("away from those at start" in cause for cause in pair.supervision.causes))
    assert pair.model.replicas.up == [0]


async def test_a_replica_that_has_fallen_back_may_round_differently_and_is_then_held_to_that(pair):
    engine = pair.model.replicas.engines[1]
    pair.shards[2].logprob = -1.005  # which the fake multiplies by up to 35
    pair.shards[2].info.fallbacks.append("graphs")
    pair.model.groups[1].note(GroupState(1, pair.model.groups[1].state.address))
    await eventually(lambda: engine.shards.info.fallbacks and engine.is_up)
    assert not any("away from" in cause for cause in pair.supervision.causes)
    pair.shards[2].logprob = -1.0
    engine.liveness.doubt()
    assert not await engine.is_alive()


async def test_the_server_gives_up_only_when_no_replica_comes_back(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_replicas=2, recovery_timeout=0.2) as router:
        await router.shard_servers[0].stop(0)
        await eventually(lambda: any("did not load within" in cause for cause in router.supervision.causes))
        assert ids_of(await start(router, [5], 3)) == continuation([5], 3)
        await router.shard_servers[2].stop(0)
        with pytest.raises(FatalError, match=r"did not recover within 0\.2 s"):
            await router.running


@pytest.mark.parametrize("routing", ["prefix", "round-robin"])
async def test_idle_replicas_do_not_keep_taking_a_moved_request_from_each_other(tokenizer_directory, routing):
    async with fake_router(tokenizer_directory, num_replicas=4, replica_routing=routing) as router:
        router.supervision.gate.clear()
        router.shard.crashes_on = lambda sequence: True
        assert ids_of(await asyncio.wait_for(start(router, [5], 9), 30)) == continuation([5], 9)


async def test_replicas_that_are_lost_together_do_not_make_a_lone_request_look_poisonous(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_replicas=4) as router:
        router.supervision.gate.clear()
        for shard in router.shards[:6]:  # dead, which shows only with the next step
            shard.crashes_on = lambda sequence: True
        assert ids_of(await start(router, [5], 9)) == continuation([5], 9)
        assert router.model.replicas.up == [3]


async def test_what_does_not_fit_beside_its_prefix_goes_to_an_idle_replica(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_replicas=2, num_blocks=10) as router:
        router.shard.gate.clear()
        prompts = [[5] * 40 + [last] for last in (6, 7)]
        replies = asyncio.gather(*(start(router, prompt, 150) for prompt in prompts))
        await eventually(lambda: router.scheduler.num_sequences == 2)
        router.shard.gate.set()
        assert [ids_of(reply) for reply in await replies] == [continuation(prompt, 150) for prompt in prompts]
        assert any(len(admitted.token_ids) > 100 for step in router.shards[2].steps for admitted in step.admitted)


async def test_a_grammar_does_not_wait_for_a_replica_whose_host_is_gone(tokenizer_directory, monkeypatch):
    asked = asyncio.Queue()

    async def never_answer(shard, request, context):
        if shard is router.shards[0]:
            asked.put_nowait(None)
            await asyncio.Future()
        return pb.PrepareGrammarReply(error="is refused by the other")

    monkeypatch.setattr(FakeShard, "PrepareGrammar", never_answer)
    monkeypatch.setattr("phalanx_router.replicas.shard_client._PREPARE_GRAMMAR_SECONDS", 600)
    async with fake_router(tokenizer_directory, num_replicas=2) as router, asyncio.timeout(30):
        preparing = asyncio.create_task(router.model.replicas.prepare_grammar("start: /a/"))
        await asked.get()
        router.model.groups[0].note(GroupState(cause="its host is gone"))
        assert await preparing == "is refused by the other"
        assert (await scrape(router))["phalanx_shard_up", "0", "0"] == 0


async def test_the_probes_age_is_that_of_the_replicas_at_work(pair):
    pair.engines[1].liveness._passed_at = -math.inf
    assert (await scrape(pair))["phalanx_liveness_probe_age_seconds",] < math.inf
    pair.shards[0].gate.clear()
    task = start(pair, [5], 9)
    await eventually(lambda: pair.engines[0].scheduler.running)
    assert (await scrape(pair))["phalanx_liveness_probe_age_seconds",] < math.inf
    pair.shards[0].gate.set()
    await task


@pytest.mark.parametrize(("field", "problem"), [("context_tokens", "context is 99"), ("vocab_size", "vocabulary")])
async def test_a_replica_that_some_requests_would_crash_is_not_used(pair, field, problem):
    setattr(pair.shards[2].info, field, 99)
    pair.model.groups[1].note(GroupState(1, pair.model.groups[1].state.address))
    await eventually(lambda: any(problem in cause for cause in pair.supervision.causes))
    assert pair.model.replicas.up == [0]


async def test_cancelled_requests_leave_nothing_behind_after_a_move(pair):
    for shard in pair.shards:
        shard.gate.clear()
    tasks = [start(pair, [20 + index] * 70, 9) for index in range(12)]
    await eventually(lambda: loads(pair) == [6, 6])
    pair.model.groups[0].note(GroupState(cause="gone"))
    await eventually(lambda: loads(pair) == [0, 12])
    for task in tasks:
        task.cancel()
    await eventually(lambda: loads(pair) == [0, 0])
    replicas, routing = pair.model.replicas, pair.model.replicas._routing
    assert not any([replicas._places, routing._promises, *routing._coming, pair.engines[0]._suspects._records])

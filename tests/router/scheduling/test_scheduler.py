import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from phalanx.internal.cache_groups import FULL_ATTENTION, MOST_STATES_HELD, Group, longest_sequence
from phalanx_router.scheduling.block_tables import BlockTables
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.budget import Claim, share_budget
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.scheduling.sequence import ImageSpan, Sequence
from phalanx_shard.speculative.ngram import NgramProposer
from tests.support.marks import breadth

BLOCK = 4
FULL, RECURRENT = Group(), Group(is_recurrent=True)
LAYOUTS = {
    "full": [FULL],
    "windows": [FULL, Group(6), Group(6)],
    "only windows": [Group(1), Group(9)],
    "recurrent": [FULL, RECURRENT],
    "all kinds": [FULL, Group(5), RECURRENT],
}


def next_token(token_ids):
    return sum(token_ids[-3:]) % 3


class Simulation:
    """Runs plans on a cache of token histories, so that any wrongly shared or reused block shows."""

    def __init__(
        self,
        blocks=100,
        idle=100,
        batch=8,
        budget=16,
        waiting=20,
        speculate=0,
        ahead=0,
        groups=FULL_ATTENTION,
        states=100,
    ):
        self.speculate, self.ahead, self.groups = speculate, ahead, groups
        self.policy = Policy(batch, budget, waiting, prefix_cache=idle > 0)
        self.pool = BlockPool(range(3, 3 + blocks), idle)
        self.states = BlockPool(range(1000, 1000 + states), idle)
        self.scheduler = Scheduler(BlockTables(BLOCK, self.pool, groups, self.states), self.policy)
        self.most_held = 0
        self.targets = {}  # the length at which each live sequence ends
        self.cache = {}
        self.admitted = {}  # what the shards have been told
        self.sent = deque()

    def add(self, prompt, new_tokens=1, **options):
        sequence = Sequence(list(prompt), len(prompt) + new_tokens, max_draft_tokens=self.speculate, **options)
        self.targets[sequence] = sequence.max_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.targets[sequence]
        self.scheduler.remove(sequence)

    def step(self, meanwhile=lambda: None):
        plan = self.scheduler.plan()
        assert plan.work or self.sent, "a step must make progress"
        assert len(plan.work) <= len(self.scheduler.running) <= self.policy.max_batch_size
        assert plan.prefill_tokens + sum(plan.draft_limits.values()) <= self.policy.max_prefill_tokens
        assert all(waiter.passed_over_steps <= self.policy.max_waiting_steps for waiter in self.scheduler.waiting)
        self.most_held = max(self.most_held, self.pool.num_held)
        if plan.work:
            self.sent.append((plan, self._run(plan)))
        meanwhile()
        while len(self.sent) > (self.ahead if plan.work else 0):
            self._deliver(*self.sent.popleft())
        held = {block for sequence in self.scheduler.running for block in sequence.blocks} - {0}
        assert len(held) == self.pool.num_held + self.states.num_held
        assert all(pool.num_held == pool.capacity - pool.num_available for pool in (self.pool, self.states))
        return plan

    def finish(self):
        return [self.step() for _ in iter(lambda: self.scheduler.has_work, False)]

    def _run(self, plan):
        for admission in plan.released:
            del self.admitted[admission]
        for sequence in plan.admitted:
            self.admitted[sequence.admission] = SimpleNamespace(
                ids=[*sequence.token_ids],
                table=[*sequence.blocks],
                computed=sequence.cached_tokens,
                recurrent_tokens=sequence.cached_tokens,
                drafter=NgramProposer(),
            )
        for admission, block in plan.grown:
            self.admitted[admission].table.append(block)
        return {work.admission: self._compute(work, plan.draft_limits.get(work, 0)) for work in plan.work}

    def _compute(self, work, draft_limit):
        """Returns the new tokens."""
        state = self.admitted[work.admission]
        draft = state.drafter.propose(state.ids, draft_limit)
        ids, known = state.ids + draft, len(state.ids)
        first = state.recurrent_tokens if RECURRENT in self.groups else state.computed
        end = state.recurrent_tokens = state.computed + work.num_tokens
        for index, group in enumerate(self.groups):
            table = state.table[index :: len(self.groups)]
            if group.is_recurrent:
                assert first == 0 or self.cache[table[(first - 1) // BLOCK]] == ids[:first]
                saved = [stop for stop in range(first + 1, end + 1) if stop % BLOCK == 0 or stop == end]
                self.cache |= {table[(stop - 1) // BLOCK]: ids[:stop] for stop in saved}
                self.cache.pop(0, None)
                continue
            for position in range(max(first + 1 - group.window, 0) if group.window else 0, end + len(draft)):
                slot = (table[position // BLOCK], position % BLOCK)
                if position >= first:
                    self.cache[slot] = (index, ids[: position + 1])
                assert slot[0] and self.cache[slot] == (index, ids[: position + 1])
        state.computed += work.num_tokens
        if state.computed == known:
            for guess in [*draft, None]:
                state.ids.append(next_token(state.ids))
                if state.ids[-1] != guess:
                    break
            state.computed = len(state.ids) - 1
        return state.ids[known:]

    def _deliver(self, plan, tokens):
        for work in plan.work:
            for token in tokens[work.admission] if work.sequence.admission == work.admission else ():
                assert token == next_token(work.sequence.token_ids)
                work.sequence.token_ids.append(token)
        self.scheduler.commit(plan, {admission: len(new) - 1 for admission, new in tokens.items() if new})
        for sequence, target in list(self.targets.items()):
            assert len(sequence.token_ids) <= target
            if len(sequence.token_ids) == target:
                self.remove(sequence)


@pytest.mark.parametrize("seed", range(20))
def test_encoders_inputs_are_never_cut_and_each_half_has_its_blocks(seed):
    rng, pool = random.Random(seed), BlockPool(range(3, 33), 0)
    tables = BlockTables(BLOCK, pool, [FULL, Group(is_encoder_output=True)])
    scheduler = Scheduler(tables, Policy(8, rng.randint(1, 40), 5, prefix_cache=False))
    for length in (rng.randint(1, 30) for _ in range(30)):
        total = length + rng.randint(2, 30)
        scheduler.add(Sequence([0] * (length + 1), total, encoder_tokens=length, uncut=[range(length + 1)]))
    while scheduler.has_work:
        plan = scheduler.plan()
        assert plan.work
        blocks = [block for sequence in scheduler.running for block in sequence.blocks if block]
        assert len(blocks) == len(set(blocks)) == pool.num_held
        for sequence, _, first, count in plan.work:
            encoded, end = sequence.encoder_tokens, first + count
            own, crossing = sequence.blocks[::2][encoded // BLOCK :], sequence.blocks[1::2]
            assert end > encoded and all(own) and len(own) * BLOCK >= end - encoded
            assert all(crossing[: tables.columns_for(encoded)]) and not any(crossing[tables.columns_for(encoded) :])
            sequence.token_ids += [0] * (end == len(sequence.token_ids))
        scheduler.commit(plan, {})
        for sequence in [each for each in scheduler.running if len(each.token_ids) == each.max_tokens]:
            scheduler.remove(sequence)
    assert not pool.num_held


@pytest.mark.parametrize("seed", [*range(15), *map(breadth, range(15, 80))])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_block_leaks_and_nobody_starves(layout, seed):
    rng, groups = random.Random(seed), LAYOUTS[layout]
    share, budget = rng.randint(4, 30), rng.randint(1, 20)
    blocks, longest = share * (len(groups) - (RECURRENT in groups)), longest_sequence(groups, share, budget, BLOCK, 140)
    simulation = Simulation(
        blocks,
        rng.choice([0, 3, 100]),
        batch=rng.randint(1, 8),
        budget=budget,
        waiting=rng.randint(0, 5),
        speculate=rng.choice([0, 9]),
        ahead=rng.choice([0, 1]),
        groups=groups,
        states=MOST_STATES_HELD + rng.choice([0, 3, 30]),
    )
    stems = [rng.choices(range(3), k=longest) for _ in range(2)]

    def arrive():
        total = rng.randint(2, rng.choice([8, longest]))
        length = rng.randint(1, total - 1)
        shared = rng.randint(0, length)
        prompt = rng.choice(stems)[:shared] + rng.choices(range(3), k=length - shared)
        return simulation.add(prompt, total - length, reads_cache=rng.random() < 0.9)

    def maybe_cancel():
        if rng.random() < 0.05 and (others := [each for each in simulation.targets if each not in watched]):
            simulation.remove(rng.choice(others))

    # However many come after them, these end within a bound that depends only on their own sizes.
    watched = [arrive() for _ in range(8)]
    for _ in range(3 * sum(simulation.targets.values())):
        while len(simulation.targets) < 12:
            arrive()
        simulation.step(meanwhile=maybe_cancel)
    assert not set(watched) & set(simulation.targets)
    simulation.finish()
    assert (simulation.pool.num_available, simulation.states.num_held) == (blocks, 0)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_window_holds_only_its_latest_blocks_and_so_fits_a_longer_sequence(ahead):
    groups = [FULL, *[Group(16)] * 5]
    simulation = Simulation(blocks=6 * 30, budget=8, ahead=ahead, groups=groups)
    assert longest_sequence(groups, 30, 8, BLOCK, 10_000) == 135 * BLOCK
    sequence = simulation.add(range(400), 140)
    assert not any(plan.preempted for plan in simulation.finish()) and len(sequence.token_ids) == 135 * BLOCK
    assert 135 < simulation.most_held <= 135 + 5 * 9


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chat_goes_on_from_its_last_turn_or_else_from_its_last_prompt(layout):
    simulation = Simulation(blocks=400, idle=100, groups=LAYOUTS[layout])
    first = simulation.add(range(42), 30)
    simulation.finish()
    whole, rewritten = simulation.add([*first.token_ids, 5]), simulation.add([*range(42), 99, 99, 99])
    simulation.finish()
    assert (whole.cached_tokens, rewritten.cached_tokens) == (68, 40)


def test_what_a_window_has_passed_is_evicted_before_the_ends_of_prompts():
    simulation = Simulation(idle=12, groups=[Group(5)])
    simulation.add(range(42), 2)
    simulation.add(range(100, 300), 2)
    simulation.finish()
    again = simulation.add(range(42))
    simulation.finish()
    assert again.cached_tokens == 40


def test_the_second_prompt_with_a_prefix_leaves_a_snapshot_for_the_rest():
    simulation = Simulation(budget=100, groups=LAYOUTS["recurrent"])
    sequences = [simulation.add([*range(40), *[100 + index] * 10]) for index in range(6)]
    simulation.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 40, 40, 40, 40]


def test_a_short_prompt_shares_the_next_step_with_a_long_one():
    simulation = Simulation()
    long = simulation.add(range(200))
    simulation.step()
    medium, short = simulation.add(range(300, 350)), simulation.add([7, 8, 9])
    assert {work.sequence: work.num_tokens for work in simulation.step().work} == {long: 13, short: 3}
    assert medium.passed_over_steps == 1


def test_a_waiting_prompt_is_passed_over_only_so_often():
    simulation = Simulation(waiting=3)
    simulation.add(range(200))
    second = simulation.add(range(300, 350))
    assert [second in simulation.step().admitted for _ in range(4)] == [False, False, False, True]


def test_the_youngest_is_preempted_and_resumes():
    simulation = Simulation(blocks=5, idle=0)
    older, younger = simulation.add([1] * 4, 12), simulation.add([2] * 4, 12)
    plans = simulation.finish()
    assert [sequence for plan in plans for sequence in plan.preempted] == [younger]
    assert len(older.token_ids) == len(younger.token_ids) == 16


@pytest.mark.parametrize("ahead", [0, 1])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(ahead):
    simulation = Simulation(ahead=ahead)
    sequences = [simulation.add([*range(40), 100 + index]) for index in range(8)]
    assert sum(plan.prefill_tokens for plan in simulation.finish()) == 40 + 8
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [40] * 7


def test_generated_tokens_are_cached_but_the_last_token_is_computed_again():
    simulation = Simulation()
    first = simulation.add(range(6), 11)
    simulation.finish()
    again, exact = simulation.add([*first.token_ids, 5]), simulation.add(first.token_ids[:16])
    uncached = simulation.add(first.token_ids, reads_cache=False)
    simulation.finish()
    assert (again.cached_tokens, exact.cached_tokens, uncached.cached_tokens) == (16, 12, 0)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(idle=5)

    def cached_tokens(token):
        sequence = simulation.add([token] * 9)
        simulation.finish()
        return sequence.cached_tokens

    assert [cached_tokens(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 4]


@pytest.mark.parametrize("seed", range(10))
def test_no_step_ends_inside_an_image_whose_tokens_see_each_other(seed):
    rng = random.Random(seed)
    simulation = Simulation(blocks=60, budget=rng.randint(1, 20), ahead=seed % 2, groups=LAYOUTS["windows"])
    for number in range(6):
        images = [ImageSpan(start, start + 13, bytes([number])) for start in (rng.randrange(9), rng.randrange(22, 40))]
        simulation.add([number] * 55, 5, images=images, uncut=[range(*image[:2]) for image in images])
    simulation.policy = replace(simulation.policy, max_prefill_tokens=simulation.policy.max_prefill_tokens + 13)
    for work in (work for plan in simulation.finish() for work in plan.work):
        assert not any(start < work.first_token + work.num_tokens < stop for start, stop, _ in work.sequence.images)


def test_the_oldest_prompt_gets_half_the_budget():
    assert share_budget(10, [Claim(100, False), *[Claim(2, False)] * 5]) == [6, 2, 2, 0, 0, 0]
    assert share_budget(3, [Claim(100, True)] * 3) == [1, 1, 1]

import random
from collections import deque
from types import SimpleNamespace

import pytest

from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.budget import Claim, share_budget
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.scheduling.sequence import Sequence
from phalanx_shard.speculative.ngram import NgramProposer

BLOCK = 4


def next_token(token_ids):
    return sum(token_ids[-3:]) % 3


class Simulation:
    """Runs plans on a cache of token histories, so that any wrongly shared or reused block shows."""

    def __init__(self, blocks=100, idle=100, batch=8, budget=16, waiting=20, speculate=0, ahead=0):
        self.speculate, self.ahead = speculate, ahead
        self.policy = Policy(BLOCK, batch, budget, waiting, prefix_cache=idle > 0)
        self.pool = BlockPool(range(3, 3 + blocks), idle)
        self.scheduler = Scheduler(self.pool, self.policy)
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
        if plan.work:
            self.sent.append((plan, self._run(plan)))
        meanwhile()
        while len(self.sent) > (self.ahead if plan.work else 0):
            self._deliver(*self.sent.popleft())
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert len(held) == self.pool.num_held == self.pool.capacity - self.pool.num_available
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
        for position in range(state.computed + work.num_tokens + len(draft)):
            slot = (state.table[position // BLOCK], position % BLOCK)
            if position >= state.computed:
                self.cache[slot] = ids[: position + 1]
            assert self.cache[slot] == ids[: position + 1]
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
        self.scheduler.settle_drafts(plan, {admission: len(new) - 1 for admission, new in tokens.items()})
        self.scheduler.commit(plan)
        for sequence, target in list(self.targets.items()):
            assert len(sequence.token_ids) <= target
            if len(sequence.token_ids) == target:
                self.remove(sequence)


@pytest.mark.parametrize("seed", range(150))
def test_no_block_leaks_and_nobody_starves(seed):
    rng = random.Random(seed)
    blocks = rng.randint(4, 30)
    simulation = Simulation(
        blocks,
        rng.choice([0, 3, 100]),
        batch=rng.randint(1, 8),
        budget=rng.randint(1, 20),
        waiting=rng.randint(0, 5),
        speculate=rng.choice([0, 9]),
        ahead=rng.choice([0, 1]),
    )
    stems = [rng.choices(range(3), k=blocks * BLOCK) for _ in range(2)]

    def arrive():
        total = rng.randint(2, rng.choice([8, blocks * BLOCK]))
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
    assert simulation.pool.num_available == blocks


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


def test_the_oldest_prompt_gets_half_the_budget():
    assert share_budget(10, [Claim(100, False), *[Claim(2, False)] * 5]) == [6, 2, 2, 0, 0, 0]
    assert share_budget(3, [Claim(100, True)] * 3) == [1, 1, 1]

import random

import pytest

from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.budget import Claim, share_budget
from phalanx_router.scheduling.drafts import Drafter
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.scheduling.sequence import Sequence

BLOCK = 4


class Simulation:
    """Runs plans on a cache of token histories, so that any wrongly shared or reused block shows."""

    def __init__(self, blocks=100, idle=100, batch=8, budget=16, waiting=20, speculate=0):
        self.speculate = speculate
        self.policy = Policy(BLOCK, batch, budget, waiting, prefix_cache=idle > 0, speculates=speculate > 0)
        self.pool = BlockPool(range(3, 3 + blocks), idle)
        self.scheduler = Scheduler(self.pool, self.policy)
        self.targets = {}  # the length at which each live sequence ends
        self.cache = {}
        self.tables = {}  # what the shards have been told

    def add(self, prompt, new_tokens=1, **options):
        sequence = Sequence(list(prompt), **options)
        self.targets[sequence] = len(prompt) + new_tokens
        sequence.drafter = Drafter(self.speculate, self.targets[sequence])
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.targets[sequence]
        self.scheduler.remove(sequence)

    def step(self, meanwhile=lambda: None):
        plan = self.scheduler.plan()
        assert plan.work, "a step must make progress"
        assert len(plan.work) <= len(self.scheduler.running) <= self.policy.max_batch_size
        assert plan.prefill_tokens + sum(map(len, plan.drafts.values())) <= self.policy.max_prefill_tokens
        assert all(waiter.passed_over_steps <= self.policy.max_waiting_steps for waiter in self.scheduler.waiting)
        for admission in plan.released:
            del self.tables[admission]
        self.tables |= {sequence.admission: list(sequence.blocks) for sequence in plan.admitted}
        for admission, block in plan.grown:
            self.tables[admission].append(block)
        for work in plan.work:
            self._compute(work, plan.drafts.get(work, []))
        meanwhile()
        self.scheduler.commit(plan)
        for work in plan.work:
            ids = work.sequence.token_ids
            if work.sequence.admission == work.admission and work.first_token + work.num_tokens == len(ids):
                for guess in [*plan.drafts.get(work, []), None]:
                    ids.append(sum(ids[-3:]) % 3)
                    if ids[-1] != guess:
                        break
        self.scheduler.settle_drafts(plan)
        for sequence, target in list(self.targets.items()):
            assert len(sequence.token_ids) <= target
            if len(sequence.token_ids) == target:
                self.remove(sequence)
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert len(held) == self.pool.num_held == self.pool.capacity - self.pool.num_available
        return plan

    def finish(self):
        return [self.step() for _ in iter(lambda: self.scheduler.has_work, False)]

    def _compute(self, work, draft):
        table, ids = self.tables[work.admission], work.sequence.token_ids + draft
        for position in range(work.first_token + work.num_tokens + len(draft)):
            slot = (table[position // BLOCK], position % BLOCK)
            if position >= work.first_token:
                self.cache[slot] = ids[: position + 1]
            assert self.cache[slot] == ids[: position + 1]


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
    for _ in range(2 * sum(simulation.targets.values())):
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


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation()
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

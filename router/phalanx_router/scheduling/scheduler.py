"""The scheduler: continuous batching with chunked prefill, prefix caching, preemption and speculative drafts.

Each step closes the gap between what sequences know and what the shards have computed.

Decoding sequences always take part. Prompts share a budget of tokens. A preempted sequence goes back to the queue
with its emitted tokens as part of its prompt, and nothing else tells it from a new one.

A step may be planned before the one before it has come back. So planning goes by counts, never by the latest tokens.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from phalanx_router.scheduling.block_tables import NO_HIT, BlockTables, Demand, Hit
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.budget import Claim, around_uncut_runs, share_budget
from phalanx_router.scheduling.queue import Queue
from phalanx_router.scheduling.sequence import SENIORITY, Sequence


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_prefill_tokens: int
    max_waiting_steps: int
    prefix_cache: bool


class Work(NamedTuple):
    sequence: Sequence
    admission: int
    first_token: int
    num_tokens: int


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    grown: list[tuple[int, int]] = field(default_factory=list)  # (admission, block)
    released: list[int] = field(default_factory=list)  # admissions
    preempted: list[Sequence] = field(default_factory=list)
    draft_limits: dict[Work, int] = field(default_factory=dict)
    prefill_tokens: int = 0


class Scheduler:
    # Shared, so that a sequence which moves to another replica keeps its seniority, and a late token cannot find it.
    _arrivals = count(1)
    _admissions = count(1)

    def __init__(self, tables: BlockTables, policy: Policy) -> None:
        self.tables = tables
        self.waiting = Queue()
        self.running: list[Sequence] = []  # oldest first
        self.policy = policy
        self._released: list[int] = []
        self._promised = Demand()  # to running prompts, which take their blocks chunk by chunk

    @property
    def pool(self) -> BlockPool:
        return self.tables.blocks

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def num_sequences(self) -> int:
        return len(self.waiting) + len(self.running)

    def has_room_for(self, sequence: Sequence) -> bool:
        return self.num_sequences < self.policy.max_batch_size and self._fits(self._prompt_demand(sequence))

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The blocks that the sequence would take from a prefix cache which had them."""
        blocks = range(self.tables.columns_for(len(sequence.token_ids)))
        return [each for index in blocks if (each := self._reusable_hash(sequence, index))]

    def add(self, sequence: Sequence) -> None:
        """The sequence, at the longest that it will get, must fit in the pool by itself."""
        if not sequence.arrival:
            sequence.arrive(next(self._arrivals))
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, for finishing, failing, cancelling and preempting alike.

        Safe while a step is running: the blocks can only be reused by later steps, and shards run steps in order.
        """
        if sequence.admission is None:
            self.waiting.remove(sequence)
        else:
            del self.running[bisect_left(self.running, sequence.seniority, key=SENIORITY)]
            self._released.append(sequence.admission)
            self.tables.release(sequence)
            sequence.admission, sequence.is_prefilling = None, True
            if not self.running:  # no plan may follow
                self._promised = Demand()

    def requeue_all(self) -> list[Sequence]:
        """For when the shards have lost their sequences. Returns those that were running."""
        running = list(self.running)
        for sequence in running:
            self.requeue(sequence)
        self._released.clear()
        return running

    def plan(self, only: Sequence | None = None) -> Plan:
        """A plan with no work is not to be sent. The next has some, once no step is running and images are ready."""
        plan = Plan()
        if only is not None:
            plan.preempted = [sequence for sequence in self.running if sequence is not only]
            for sequence in plan.preempted:
                self.requeue(sequence)
        self._plan_running(plan)
        self._plan_prefills(plan, only)
        self._plan_drafts(plan)
        if plan.work:
            plan.released, self._released = self._released, []
        return plan

    def commit(self, plan: Plan, right_tokens: Mapping[int, int], is_sound: bool = True) -> None:
        """Take in a finished step, after its tokens have been appended and failed sequences have been removed.

        `right_tokens` counts by admission the drafts that were right. Only a sound step's blocks are published.
        """
        for work, limit in plan.draft_limits.items():
            if work.sequence.admission == work.admission:
                work.sequence.computed_tokens -= limit - right_tokens.get(work.admission, 0)
        size = self.tables.tokens_per_block
        for sequence, admission, first_token, num_tokens in plan.work:
            if sequence.admission == admission:
                # Without the drafts, which a recurrent state takes in only with the next step.
                settled = min(first_token + num_tokens, len(sequence.token_ids) - 1 - right_tokens.get(admission, 0))
                if settled // size > sequence.settled_columns:
                    self.tables.settle(sequence, settled // size, publishes=is_sound and self.policy.prefix_cache)

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence)

    def _plan_running(self, plan: Plan) -> None:
        """Oldest first, give each decode its token, and promise each prompt the blocks that it has yet to take."""
        self._promised = Demand()
        # Preemption shortens the list from its end, so it never takes a sequence that is already in the plan.
        for sequence in self.running:
            if sequence.is_prefilling:
                demand = self._prompt_demand(sequence) - self.tables.held(sequence.blocks)
                if self._make_room(demand, sequence, plan):
                    self._promised += demand
            elif sequence.computed_tokens + 1 >= sequence.max_tokens:
                continue
            elif sequence.computed_tokens < self.tables.room_tokens(sequence):
                self._schedule(sequence, 1, plan)
            elif self._make_room(self.tables.column_demand, sequence, plan):
                self._schedule(sequence, 1, plan)
                self._grow(sequence, plan, every_state=True)

    def _make_room(self, demand: Demand, sequence: Sequence, plan: Plan) -> bool:
        """Preempt the youngest sequences until the demand fits. False if that has ended with this one."""
        while sequence.admission is not None and not self._fits(demand):
            plan.preempted.append(self.running[-1])
            self.requeue(self.running[-1])
        return sequence.admission is not None

    def _fits(self, demand: Demand) -> bool:
        return all(count + self._promised[pool] <= pool.num_available for pool, count in demand.items())

    def _prompt_demand(self, sequence: Sequence) -> Demand:
        return self.tables.prompt_demand(sequence, self.policy.max_prefill_tokens + sequence.most_overrun_tokens)

    def _grow(self, sequence: Sequence, plan: Plan, every_state: bool) -> None:
        assert sequence.admission is not None
        plan.grown += [(sequence.admission, block) for block in self.tables.grow(sequence, every_state)]

    def _plan_prefills(self, plan: Plan, only: Sequence | None) -> None:
        policy = self.policy
        started = [sequence for sequence in self.running if sequence.is_prefilling]
        hits = {} if plan.preempted else self._find_admissible(started, only)
        sequences = sorted([*started, *hits], key=SENIORITY)
        claims = []
        for sequence in sequences:
            if sequence in hits:
                sequence.computed_tokens = hits[sequence].columns * self.tables.tokens_per_block
            overdue = sequence in hits and sequence.passed_over_steps >= policy.max_waiting_steps
            claims.append(Claim(len(sequence.token_ids) - sequence.computed_tokens, overdue))

        grants = around_uncut_runs(sequences, share_budget(policy.max_prefill_tokens, claims))
        for sequence, num_tokens in zip(sequences, grants, strict=True):
            if sequence in hits and num_tokens:
                self._admit(sequence, hits[sequence], plan)
            elif sequence in hits:
                sequence.passed_over_steps += 1
            if num_tokens:
                self._schedule(sequence, num_tokens, plan)
                sequence.is_prefilling = sequence.computed_tokens < len(sequence.token_ids)
        # Only now that every admitted sequence holds its cached blocks can allocating not evict one of them.
        for sequence in plan.admitted:
            self.tables.grow(sequence, every_state=False)
        for sequence in started:
            self._grow(sequence, plan, every_state=False)
        self._promised = Demand()
        for sequence in (*started, *plan.admitted):
            if sequence.is_prefilling:
                self._promised += self._prompt_demand(sequence) - self.tables.held(sequence.blocks)
        plan.prefill_tokens = sum(grants)

    def _plan_drafts(self, plan: Plan) -> None:
        """Drafts get the tokens and blocks that are left over, so they never hold up or preempt real work."""
        size, budget = self.tables.tokens_per_block, self.policy.max_prefill_tokens - plan.prefill_tokens
        for work in plan.work:
            sequence = work.sequence
            if not sequence.max_draft_tokens or sequence.is_prefilling or sequence in plan.admitted:
                continue
            demand = self.tables.column_demand.items()
            spare_columns = min((pool.num_available - self._promised[pool]) // count for pool, count in demand)
            # A draft that is right throughout yields one token more.
            end = min(self.tables.room_tokens(sequence) + max(spare_columns, 0) * size, sequence.max_tokens - 1)
            if (limit := min(sequence.max_draft_tokens, budget, end - sequence.computed_tokens)) > 0:
                sequence.computed_tokens += limit
                self._grow(sequence, plan, every_state=True)
                plan.draft_limits[work] = limit
                budget -= limit

    def _find_admissible(self, started: list[Sequence], only: Sequence | None) -> dict[Sequence, Hit]:
        """The head of the queue, as far as it fits, with what the prefix cache has for each sequence.

        Stopping at the first that does not fit keeps small requests from starving a large one. A sequence is left
        waiting while another is computing the column that it needs next.
        """
        policy, demand = self.policy, Demand()
        room = min(policy.max_batch_size - len(self.running), policy.max_prefill_tokens - len(started))
        if not room or not self.waiting or (only is not None and only.admission is not None):
            return {}
        waiting = self.waiting.in_turn(self.running) if only is None else [only]
        coming = {self._reusable_hash(each, each.settled_columns) for each in self.running}
        coming |= {self._next_needed(each, each.settled_columns, each.resume_columns[0]) for each in started}
        admissible = {}
        for sequence in islice((each for each in waiting if each.is_ready), room):
            hit = self.tables.find(sequence) if policy.prefix_cache and sequence.reads_cache else NO_HIT
            wanted = self._next_needed(sequence, hit.columns, hit.shared_columns)
            if wanted is not None and wanted in coming and sequence.reads_cache:
                continue
            demand += self._prompt_demand(sequence) - self.tables.held_by_others(hit)
            if not self._fits(demand):
                break
            admissible[sequence] = hit
            coming.add(wanted)
        return admissible

    def _next_needed(self, sequence: Sequence, columns: int, shared_columns: int) -> bytes | None:
        """The name of the column that would lengthen its hit: the last of a shared prefix, or else the next."""
        return self._reusable_hash(sequence, shared_columns - 1 if shared_columns > columns else columns)

    def _reusable_hash(self, sequence: Sequence, index: int) -> bytes | None:
        """The block with the last token is never reused: that token has to be computed to get its logits."""
        size = self.tables.tokens_per_block
        if self.policy.prefix_cache and (index + 1) * size < len(sequence.token_ids):
            return sequence.block_hash(index, size)
        return None

    def _admit(self, sequence: Sequence, hit: Hit, plan: Plan) -> None:
        self.remove(sequence)
        insort(self.running, sequence, key=SENIORITY)
        self.tables.take(sequence, hit)
        sequence.admission, sequence.passed_over_steps = next(self._admissions), 0
        sequence.cached_tokens = sequence.computed_tokens
        plan.admitted.append(sequence)

    def _schedule(self, sequence: Sequence, num_tokens: int, plan: Plan) -> None:
        assert sequence.admission is not None
        plan.work.append(Work(sequence, sequence.admission, sequence.computed_tokens, num_tokens))
        sequence.computed_tokens += num_tokens

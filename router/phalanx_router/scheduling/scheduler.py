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

from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.budget import Claim, share_budget
from phalanx_router.scheduling.queue import Queue
from phalanx_router.scheduling.sequence import SENIORITY, Sequence


@dataclass(frozen=True)
class Policy:
    tokens_per_block: int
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

    def __init__(self, pool: BlockPool, policy: Policy) -> None:
        self.pool = pool
        self.waiting = Queue()
        self.running: list[Sequence] = []  # oldest first
        self.policy = policy
        self._released: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def num_sequences(self) -> int:
        return len(self.waiting) + len(self.running)

    def has_room_for(self, sequence: Sequence) -> bool:
        return self.num_sequences < self.policy.max_batch_size and self._blocks_for(sequence) <= self.pool.num_available

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The blocks that the sequence would take from a prefix cache which had them."""
        blocks = range(self._blocks_for(sequence))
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
            self.pool.release(sequence.blocks)
            sequence.admission, sequence.blocks, sequence.is_prefilling = None, [], True

    def requeue_all(self) -> list[Sequence]:
        """For when the shards have lost their sequences. Returns those that were running."""
        running = list(self.running)
        for sequence in running:
            self.requeue(sequence)
        self._released.clear()
        return running

    def plan(self, only: Sequence | None = None) -> Plan:
        """A plan with no work is not to be sent. The next one will have some, at the latest once no step is running."""
        plan = Plan()
        if only is not None:
            plan.preempted = [sequence for sequence in self.running if sequence is not only]
            for sequence in plan.preempted:
                self.requeue(sequence)
        self._plan_decodes(plan)
        self._plan_prefills(plan, only)
        self._plan_drafts(plan)
        if plan.work:
            plan.released, self._released = self._released, []
        return plan

    def commit(self, plan: Plan) -> None:
        """Offer a finished step's full blocks to the prefix cache, after its tokens have been appended.

        Failed sequences must be removed first.
        """
        if not self.policy.prefix_cache:
            return
        size = self.policy.tokens_per_block
        for sequence, admission, first_token, num_tokens in plan.work:
            computed_tokens = min(first_token + num_tokens, len(sequence.token_ids) - 1)
            while sequence.admission == admission and sequence.published_blocks < computed_tokens // size:
                index = sequence.published_blocks
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index, size))
                sequence.published_blocks += 1

    def settle_drafts(self, plan: Plan, right_tokens: Mapping[int, int]) -> None:
        """Take back the positions that a finished step could have computed and did not. The keys are admissions."""
        for work, limit in plan.draft_limits.items():
            if work.sequence.admission == work.admission:
                work.sequence.computed_tokens -= limit - right_tokens.get(work.admission, 0)

    def _plan_drafts(self, plan: Plan) -> None:
        """Drafts get the tokens and blocks that are left over, so they never hold up or preempt real work."""
        size, budget = self.policy.tokens_per_block, self.policy.max_prefill_tokens - plan.prefill_tokens
        for work in plan.work:
            sequence = work.sequence
            if not sequence.max_draft_tokens or sequence.is_prefilling or sequence in plan.admitted:
                continue
            # A draft that is right throughout yields one token more.
            end = min((len(sequence.blocks) + self.pool.num_available) * size, sequence.max_tokens - 1)
            if (limit := min(sequence.max_draft_tokens, budget, end - sequence.computed_tokens)) > 0:
                sequence.computed_tokens += limit
                while len(sequence.blocks) * size < sequence.computed_tokens:
                    self._grow(sequence, plan)
                plan.draft_limits[work] = limit
                budget -= limit

    def _plan_decodes(self, plan: Plan) -> None:
        # Preemption shortens the list from its end, so it never takes a sequence that is already in the plan.
        for sequence in self.running:
            if sequence.is_prefilling or sequence.computed_tokens + 1 >= sequence.max_tokens:
                continue
            if sequence.computed_tokens == len(sequence.blocks) * self.policy.tokens_per_block:
                self._grow(sequence, plan)
            if sequence.admission is not None:
                self._schedule(sequence, 1, plan)

    def _grow(self, sequence: Sequence, plan: Plan) -> None:
        """Add a block, preempting the youngest sequences for it, which may end with this one."""
        while sequence.admission is not None:
            if self.pool.num_available:
                sequence.blocks.append(self.pool.allocate())
                plan.grown.append((sequence.admission, sequence.blocks[-1]))
                return
            plan.preempted.append(self.running[-1])
            self.requeue(self.running[-1])

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence)

    def _plan_prefills(self, plan: Plan, only: Sequence | None) -> None:
        policy = self.policy
        started = [sequence for sequence in self.running if sequence.is_prefilling]
        cached_blocks = {} if plan.preempted else self._find_admissible(started, only)
        sequences = sorted([*started, *cached_blocks], key=SENIORITY)
        claims = []
        for sequence in sequences:
            if sequence in cached_blocks:
                sequence.computed_tokens = len(cached_blocks[sequence]) * policy.tokens_per_block
            overdue = sequence in cached_blocks and sequence.passed_over_steps >= policy.max_waiting_steps
            claims.append(Claim(len(sequence.token_ids) - sequence.computed_tokens, overdue))

        grants = share_budget(policy.max_prefill_tokens, claims)
        for sequence, num_tokens in zip(sequences, grants, strict=True):
            if sequence in cached_blocks and num_tokens:
                self._admit(sequence, cached_blocks[sequence], plan)
            elif sequence in cached_blocks:
                sequence.passed_over_steps += 1
            if num_tokens:
                self._schedule(sequence, num_tokens, plan)
                sequence.is_prefilling = sequence.computed_tokens < len(sequence.token_ids)
        # Only now that every admitted sequence holds its cached blocks can allocating not evict one of them.
        for sequence in plan.admitted:
            sequence.blocks += [self.pool.allocate() for _ in range(self._blocks_for(sequence) - len(sequence.blocks))]
        plan.prefill_tokens = sum(grants)

    def _find_admissible(self, started: list[Sequence], only: Sequence | None) -> dict[Sequence, list[int]]:
        """The head of the queue, as far as it fits, with each sequence's blocks in the prefix cache.

        Stopping at the first that does not fit keeps small requests from starving a large one. A sequence is left
        waiting while another is computing the block that it needs next.
        """
        policy, available = self.policy, self.pool.num_available
        room = min(policy.max_batch_size - len(self.running), policy.max_prefill_tokens - len(started))
        if not room or not self.waiting or (only is not None and only.admission is not None):
            return {}
        waiting = self.waiting.in_turn(self.running) if only is None else [only]
        coming = {self._reusable_hash(sequence, sequence.published_blocks) for sequence in self.running}
        admissible = {}
        for sequence in islice(waiting, room):
            cached = self._find_cached(sequence)
            wanted = self._reusable_hash(sequence, len(cached))
            if wanted is not None and wanted in coming and sequence.reads_cache:
                continue
            available -= self._blocks_for(sequence) - sum(map(self.pool.is_held, cached))
            if available < 0:
                break
            admissible[sequence] = cached
            coming.add(wanted)
        return admissible

    def _find_cached(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        while sequence.reads_cache and (wanted := self._reusable_hash(sequence, len(blocks))):
            if (block := self.pool.find(wanted)) is None:
                break
            blocks.append(block)
        return blocks

    def _reusable_hash(self, sequence: Sequence, index: int) -> bytes | None:
        """The block with the last token is never reused: that token has to be computed to get its logits."""
        size = self.policy.tokens_per_block
        if self.policy.prefix_cache and (index + 1) * size < len(sequence.token_ids):
            return sequence.block_hash(index, size)
        return None

    def _admit(self, sequence: Sequence, cached: list[int], plan: Plan) -> None:
        self.remove(sequence)
        insort(self.running, sequence, key=SENIORITY)
        for block in cached:
            self.pool.share(block)
        sequence.admission, sequence.passed_over_steps = next(self._admissions), 0
        sequence.blocks, sequence.published_blocks = cached, len(cached)
        sequence.cached_tokens = sequence.computed_tokens
        plan.admitted.append(sequence)

    def _schedule(self, sequence: Sequence, num_tokens: int, plan: Plan) -> None:
        assert sequence.admission is not None
        plan.work.append(Work(sequence, sequence.admission, sequence.computed_tokens, num_tokens))
        sequence.computed_tokens += num_tokens

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self.policy.tokens_per_block)

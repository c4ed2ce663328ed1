"""The sequences' block tables, for every cache group: prefix hits, growing, publishing, and giving blocks back.

`phalanx.internal.cache_groups` describes a table. Sequences give back what they have passed only at the start of a
column, so the last full column can always be gone on from: by the next turn of a chat, or after a preemption.
"""

from collections import Counter
from collections.abc import Iterator
from collections.abc import Sequence as Items
from itertools import cycle
from typing import NamedTuple

from phalanx.internal.cache_groups import FULL_ATTENTION, Group
from phalanx.internal.protocol import NULL_BLOCK
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.sequence import Sequence

Demand = Counter[BlockPool]


class Hit(NamedTuple):
    """What the prefix cache has for a sequence."""

    table: list[int]
    columns: int  # that need not be computed
    shared_columns: int  # that an earlier sequence had too, whether or not a window or a state is left of them


NO_HIT = Hit([], 0, 0)


class BlockTables:
    def __init__(
        self,
        tokens_per_block: int,
        blocks: BlockPool,
        groups: Items[Group] = FULL_ATTENTION,
        states: BlockPool | None = None,
    ) -> None:
        self.tokens_per_block, self.groups = tokens_per_block, groups
        self.blocks, self.states = blocks, states
        self._pools = [states if states is not None and group.is_recurrent else blocks for group in groups]
        self.column_demand = Demand(self._pools)
        self._passing = [index for index, group in enumerate(groups) if group.window or group.is_recurrent]

    def columns_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def room_tokens(self, sequence: Sequence) -> int:
        """How many tokens its table covers."""
        return len(sequence.blocks) // len(self.groups) * self.tokens_per_block

    def prompt_demand(self, sequence: Sequence, step_tokens: int) -> Demand:
        """The most that it holds at once until its known tokens are computed."""
        demand, columns = Demand(), self.columns_for(len(sequence.token_ids))
        for group, pool in zip(self.groups, self._pools, strict=True):
            demand[pool] += group.most_held(columns, step_tokens, self.tokens_per_block)
        return demand

    def held(self, table: list[int]) -> Demand:
        """Those of a sequence's blocks that it holds."""
        demand, width = Demand(), len(self.groups)
        for index, pool in enumerate(self._pools):
            entries = table[index::width]
            demand[pool] += len(entries) - entries.count(NULL_BLOCK)
        return demand

    def held_by_others(self, hit: Hit) -> Demand:
        """Those of its blocks that cost no room. One that its new holder will pass and have to replace does."""
        width = len(self.groups)
        lasting = (index for index in range(width) if index not in self._passing)
        return Demand({self.blocks: sum(sum(map(self.blocks.is_held, hit.table[index::width])) for index in lasting)})

    def find(self, sequence: Sequence) -> Hit:
        """The longest prefix of which every group has what it needs. The last token is left to give its logits."""
        size, width = self.tokens_per_block, len(self.groups)
        found: list[int] = []
        last_misses, columns, shared = [-1] * width, 0, 0
        for column in range((len(sequence.token_ids) - 1) // size):
            entries = [pool.find(self._name(sequence, column, index)) for index, pool in enumerate(self._pools)]
            if misses := [index for index, entry in enumerate(entries) if entry is None]:
                if not set(misses) <= set(self._passing):
                    break
                last_misses = [column if index in misses else last for index, last in enumerate(last_misses)]
            found += [entry or NULL_BLOCK for entry in entries]
            if all(last_misses[index] < self.groups[index].first_needed(column + 1, size) for index in self._passing):
                columns = column + 1
            shared = column + 1 if len(misses) < width else shared
        table = found[: columns * width]
        for index in self._passing:
            passed = self.groups[index].first_needed(columns, size)
            table[index : passed * width : width] = [NULL_BLOCK] * passed
        return Hit(table, columns, shared)

    def take(self, sequence: Sequence, hit: Hit) -> None:
        for pool, block in self._entries(hit.table):
            pool.share(block)
        sequence.blocks, sequence.settled_columns = list(hit.table), hit.columns
        sequence.resume_columns = (hit.shared_columns, (len(sequence.token_ids) - 1) // self.tokens_per_block)

    def grow(self, sequence: Sequence, every_state: bool) -> list[int]:
        """Add columns up to its computed tokens, and return their entries. The caller has seen to the room.

        A prompt gets a state only where this step ends and where others are likely to resume.
        """
        known, end = len(sequence.blocks), self.columns_for(sequence.computed_tokens)
        for column in range(known // len(self.groups), end):
            has_state = every_state or column + 1 == end or column + 1 in sequence.resume_columns
            place = (column, sequence.encoder_tokens * self.groups[-1].is_encoder_output, self.tokens_per_block)
            sequence.blocks += [
                pool.allocate() if (has_state if group.is_recurrent else group.has_column(*place)) else NULL_BLOCK
                for group, pool in zip(self.groups, self._pools, strict=True)
            ]
        return sequence.blocks[known:]

    def settle(self, sequence: Sequence, columns: int, publishes: bool) -> None:
        """No step will write to so many columns again: name them, and give back what later ones do not read."""
        size, width, table, before = self.tokens_per_block, len(self.groups), sequence.blocks, sequence.settled_columns
        for place in range(before * width, columns * width) if publishes else ():
            if table[place] != NULL_BLOCK:
                self._pools[place % width].publish(table[place], self._name(sequence, *divmod(place, width)))
        for index in self._passing:
            group = self.groups[index]
            for column in range(group.first_needed(before, size), group.first_needed(columns, size)):
                if (block := table[column * width + index]) != NULL_BLOCK:
                    is_wanted = any(group.first_needed(end, size) <= column < end for end in sequence.resume_columns)
                    self._pools[index].release([block], is_wanted)
                    table[column * width + index] = NULL_BLOCK
        sequence.settled_columns = columns

    def release(self, sequence: Sequence) -> None:
        for pool in dict.fromkeys(self._pools):
            pool.release([block for owner, block in self._entries(sequence.blocks) if owner is pool])
        sequence.blocks = []

    def _entries(self, table: list[int]) -> Iterator[tuple[BlockPool, int]]:
        return ((pool, block) for pool, block in zip(cycle(self._pools), table) if block != NULL_BLOCK)

    def _name(self, sequence: Sequence, column: int, group: int) -> bytes:
        return sequence.block_hash(column, self.tokens_per_block) + (bytes([group]) if group else b"")

"""Cache groups: the sets of layers that each have a block table, and what a sequence needs of each.

A sequence's tables are one list with a *column* for every block of tokens. A column has an entry for each group.

- The attention groups draw on one pool of equal blocks. A group with a window needs only its latest columns.
- A recurrent group has a pool of its own. Its entry is the state after the column's last computed token, which for a
  full column is a snapshot to go on from. Most columns of a prompt have none.
- In an encoder-decoder, one group holds the encoder's output, in the columns of the encoder's tokens. The decoder's own
  group starts in the column of its first token, and fills that from its beginning.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A prompt's last snapshot and two that are worth keeping, the state that a step starts from, and two steps' results.
MOST_STATES_HELD = 6
_STEPS_IN_FLIGHT = 2


class Group(NamedTuple):
    window: int = 0  # how many keys a query sees; 0 is all
    is_recurrent: bool = False
    is_encoder_output: bool = False

    def has_column(self, column: int, encoder_tokens: int, tokens_per_block: int) -> bool:
        if self.is_encoder_output:
            return column * tokens_per_block < encoder_tokens
        return column >= encoder_tokens // tokens_per_block

    def first_needed(self, column: int, tokens_per_block: int) -> int:
        """The first column that the tokens from this column on read."""
        if self.is_recurrent:
            return max(column - 1, 0)
        return max(column * tokens_per_block + 1 - self.window, 0) // tokens_per_block if self.window else 0

    def most_held(self, columns: int, step_tokens: int, tokens_per_block: int) -> int:
        """The most blocks that a sequence of so many columns holds at once, if a step computes up to so many tokens."""
        if self.is_recurrent:
            return min(columns, MOST_STATES_HELD)
        if not self.window:
            return columns
        behind, ahead = self.window - 1, tokens_per_block - 1 + _STEPS_IN_FLIGHT * step_tokens
        return min(columns, -(-behind // tokens_per_block) - (-ahead // tokens_per_block))


FULL_ATTENTION = (Group(),)


def count_attention(groups: Sequence[Group]) -> int:
    return sum(not group.is_recurrent for group in groups)


def whole_table(groups: Sequence[Group], blocks: Iterable[int], state: int | None = None) -> list[int]:
    """A table that gives nothing back, for work that no scheduler plans.

    The blocks are numbered within a group's equal share of the pool. The state is by default the first's number.
    """
    table: list[int] = []
    shares = count_attention(groups)
    for block in blocks:
        state = block if state is None else state
        table += [state if group.is_recurrent else block * shares + index for index, group in enumerate(groups)]
    return table


def longest_sequence(
    groups: Sequence[Group], blocks_per_group: int, step_tokens: int, tokens_per_block: int, context_tokens: int
) -> int:
    """In tokens. With windows, that is more than a group's share of the pool holds."""

    def most_blocks(columns: int) -> int:
        return sum(each.most_held(columns, step_tokens, tokens_per_block) for each in groups if not each.is_recurrent)

    lengths = range(1, max(blocks_per_group, -(-context_tokens // tokens_per_block)) + 1)
    return bisect_right(lengths, blocks_per_group * count_attention(groups), key=most_blocks) * tokens_per_block

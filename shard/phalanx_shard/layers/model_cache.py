"""A model's cache on one rank: sorts its layers into cache groups, and allocates their blocks and states.

The attention groups share one pool, so a block that a window gives back can serve any of them. A block is then a page
of bytes, in which the layers of whichever group holds it lie side by side.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from phalanx.internal.cache_groups import Group, count_attention
from phalanx_shard.kernels.interface import Kernels, KVCache
from phalanx_shard.layers.attention import PagedAttention, Sight
from phalanx_shard.layers.linear_attention import GatedDeltaNet

_MOST_GROUPS = 16  # each is more work for the scheduler
_TOLERATED_PADDING = 0.05
_ALIGNMENT_BYTES = 128


class ModelCache:
    def __init__(
        self,
        kernels: Kernels,
        attentions: Sequence[PagedAttention],
        recurrents: Sequence[GatedDeltaNet] = (),
        groups_by_window: bool = True,
    ) -> None:
        self._kernels, self._attentions, self._recurrents = kernels, attentions, recurrents
        self._block_bytes = 0
        own = [layer for layer in attentions if layer.sight is not Sight.ENCODER]
        crossing = [layer for layer in attentions if layer.sight is Sight.ENCODER]
        groups = [(Group(window), layers) for window, layers in (_grouped(own) if groups_by_window else [(0, own)])]
        self._set_groups(groups + [(Group(is_encoder_output=True), crossing)] * bool(crossing))

    def keep_whole_history(self) -> None:
        """Put all attention layers in one group, which gives no block back. Only before `allocate`."""
        self._set_groups([(Group(), list(self._attentions))])

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(layer.state_bytes for layer in self._recurrents)

    @property
    def nbytes(self) -> int:
        return self._block_bytes + sum(part.nbytes for layer in self._recurrents for part in layer.cache)

    def allocate(self, blocks_per_group: int, dtype: torch.dtype, num_states: int = 1) -> int:
        """Returns the bytes of the blocks."""
        for recurrent in self._recurrents:
            recurrent.allocate_cache(num_states)
        if len(self._members) > 1:
            self._block_bytes = self._allocate_pages(blocks_per_group * len(self._members), dtype)
        else:
            for layer in self._attentions:
                layer.allocate_cache(blocks_per_group, dtype)
            self._block_bytes = sum(part.nbytes for layer in self._attentions for part in layer.cache)
        return self._block_bytes

    def zero(self, blocks_per_group: int) -> None:
        """Clear the first so many blocks and states."""
        for attention in self._attentions:
            for part in attention.cache:
                part[: blocks_per_group * count_attention(self.groups)].zero_()
        for recurrent in self._recurrents:
            for part in recurrent.cache:
                part[:blocks_per_group].zero_()

    def _set_groups(self, groups: list[tuple[Group, list[PagedAttention]]]) -> None:
        self._members = [layers for _, layers in groups]
        self.groups = [group for group, _ in groups] + [Group(is_recurrent=True)] * bool(self._recurrents)
        for index, layers in enumerate(self._members):
            for layer in layers:
                layer.cache_group = index
        for recurrent in self._recurrents:
            recurrent.cache_group = len(self._members)

    def _allocate_pages(self, num_pages: int, dtype: torch.dtype) -> int:
        for layer in self._attentions:
            layer.allocate_cache(1, dtype)  # which shows how the kernels lay out a block
        page_bytes = max(sum(_room(part) for layer in layers for part in layer.cache) for layers in self._members)
        pages = self._kernels.allocate((num_pages, page_bytes), torch.uint8)
        for layers in self._members:
            starts = accumulate((_room(part) for layer in layers for part in layer.cache), initial=0)
            for layer in layers:
                layer.cache = KVCache(*[_in_pages(pages, next(starts), part) for part in layer.cache])
        return pages.nbytes


def _room(block: Tensor) -> int:
    return -(-block.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _in_pages(pages: Tensor, start: int, like: Tensor) -> Tensor:
    return torch.unflatten(pages[:, start : start + like.nbytes].view(like.dtype), 1, like.shape[1:])


def _grouped(attentions: Sequence[PagedAttention]) -> list[tuple[int, list[PagedAttention]]]:
    """Each group's window and layers, full attention first: the fewest groups that fill equal pages well.

    It goes by the whole model's widths, so that all ranks agree.
    """
    kinds: dict[int, list[PagedAttention]] = {}
    for layer in sorted(attentions, key=lambda layer: layer.spec.window):
        kinds.setdefault(layer.spec.window, []).append(layer)

    def width(layers: Sequence[PagedAttention]) -> int:
        return sum(layer.model_cache_width for layer in layers)

    def pieces(window: int, count: int) -> list[list[PagedAttention]]:
        return [kinds[window][start::count] for start in range(count)]

    def page_width(counts: dict[int, int], window: int) -> int:
        return max(map(width, pieces(window, counts[window])))

    def padding(counts: dict[int, int]) -> float:
        return 1 - width(attentions) / (sum(counts.values()) * max(map(partial(page_width, counts), kinds)))

    # The kind with the widest page is cut into one more piece each time.
    tried = [dict.fromkeys(kinds, 1)]
    while padding(counts := tried[-1]) > _TOLERATED_PADDING and sum(counts.values()) < _MOST_GROUPS:
        widest = max(kinds, key=partial(page_width, counts))
        if counts[widest] == len(kinds[widest]):
            break
        tried.append(counts | {widest: counts[widest] + 1})
    return [(window, piece) for window, count in min(tried, key=padding).items() for piece in pieces(window, count)]

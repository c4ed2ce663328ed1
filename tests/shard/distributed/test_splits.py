from itertools import pairwise

import pytest

from phalanx_shard.distributed.process_group import ProcessGroup


def parts_of(width, size):
    return [ProcessGroup(rank, size).share_width(width) for rank in range(size)]


@pytest.mark.parametrize(
    ("width", "size", "expected"),
    [
        (14336, 3, [4736, 4800, 4800]),
        (151936, 7, [21696] * 6 + [21760]),
        (14336, 4, [3584] * 4),
        (768, 8, [96] * 8),  # multiples of 64 would give some ranks twice the work of others
        (128, 3, [42, 43, 43]),
        (50257, 2, [25128, 25129]),
    ],
)
def test_widths_are_aligned_where_they_allow_it(width, size, expected):
    assert [len(part) for part in parts_of(width, size)] == expected


@pytest.mark.parametrize("size", range(1, 10))
def test_every_width_is_covered_once_and_rank_0_has_the_least(size):
    for width in range(size, 1400):
        parts = parts_of(width, size)
        assert (parts[0].start, parts[-1].stop) == (0, width)
        assert all(earlier.stop == later.start for earlier, later in pairwise(parts))
        assert 0 < len(parts[0]) == min(map(len, parts)) >= max(map(len, parts)) - 64

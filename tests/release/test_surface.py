"""Nothing that a release made public may go. If this fails, put it back; never edit a record."""

import pytest

from tests.release import surface


@pytest.fixture(scope="module")
def facts():
    return surface.facts()


@pytest.mark.parametrize("record", sorted(surface.RECORDS.glob("*.txt")), ids=lambda path: path.stem)
def test_a_release_is_still_whole(record, facts):
    released = record.read_text().splitlines()
    assert len(released) > 1000
    assert [fact for fact in released if fact not in facts] == []

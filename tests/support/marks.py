"""Sharing a test's cases between `make test` and `make test-models`."""

import pytest


def breadth(*values, **options):
    """A case of a parametrized test that only `make test-models` runs."""
    return pytest.param(*values, marks=pytest.mark.models, **options)


def breadth_except(cases, *representatives):
    """All the cases, of which `make test` runs only these."""
    assert all(each in cases for each in representatives)
    return [case if case in representatives else breadth(case) for case in cases]

"""What can be checked without Prometheus. `make test-monitoring` runs the queries and the rules."""

import re
from itertools import combinations, product

from prometheus_client import REGISTRY

from phalanx_router import errors
from phalanx_router.engine.request import GenerationRequest
from tests.support.monitoring import DASHBOARD, DIRECTORY, RULES, TARGETS, VARIABLE_QUERIES

SUFFIXES = {"counter": ["_total"], "histogram": ["_bucket", "_sum", "_count"], "info": ["_info"], "gauge": [""]}
ADDED_LABELS = {"job", "instance", "le"}


def test_every_metric_and_label_that_the_files_name_exists():
    labels = {
        family.name + suffix: {*getattr(REGISTRY._names_to_collectors[family.name + suffix], "_labelnames", ())}
        for family in REGISTRY.collect()
        if family.name.startswith(("phalanx_", "process_"))
        for suffix in SUFFIXES[family.type]
    }
    queries = [*(rule["expr"] for rule in RULES), *(each["expr"] for _, each in TARGETS), *VARIABLE_QUERIES.values()]
    for query in queries:
        selectors = re.findall(r"\b((?:phalanx|process)_\w+)(\{.*?\})?", query)
        grouped = {label for each in re.findall(r"by \((.*?)\)", query) for label in each.split(", ")}
        assert selectors, query
        for name, matchers in selectors:
            assert name in labels, query
            assert {*re.findall(r"(\w+)=", matchers), *grouped} <= labels[name] | ADDED_LABELS, query


def test_every_outcome_has_a_zero_for_its_rate_to_begin_from():
    with GenerationRequest("first of its API", {}):
        pass
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, errors.RequestError)]
    manual = (DIRECTORY.parent / "docs/observability.md").read_text()
    for outcome in {errors.OK, *(kind.outcome for kind in kinds)}:
        count = REGISTRY.get_sample_value(
            "phalanx_requests_ended_total", {"api": "first of its API", "outcome": outcome}
        )
        assert count == (outcome == errors.CANCELLED) and f"`{outcome}`" in manual


def test_no_two_panels_share_an_id_or_a_place():
    def cells(place):
        return set(product(range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"])))

    for first, second in combinations(DASHBOARD["panels"], 2):
        assert first["id"] != second["id"]
        assert not cells(first["gridPos"]) & cells(second["gridPos"])


def test_the_manual_lists_every_alert():
    manual = (DIRECTORY.parent / "docs/observability.md").read_text()
    assert re.findall(r"^\| `(Phalanx\w+)`", manual, re.MULTILINE) == [rule["alert"] for rule in RULES]

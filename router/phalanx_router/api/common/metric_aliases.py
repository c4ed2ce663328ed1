"""Metric aliases: our Prometheus series again under other servers' names. Nothing is measured twice."""

from collections.abc import Callable, Mapping

from prometheus_client import Metric
from prometheus_client.metrics import MetricWrapperBase

Labels = dict[str, str]


def renamed(
    name: str, source: MetricWrapperBase, selector: Mapping[str, str], relabel: Callable[[Labels], Labels]
) -> Metric:
    """The series that have the selector's labels, without those labels."""
    [ours] = source.collect()
    theirs = Metric(name, f"See {ours.name}.", ours.type)
    for sample in ours.samples:
        if selector.items() <= sample.labels.items():
            labels = {key: value for key, value in sample.labels.items() if key not in selector}
            theirs.add_sample(name + sample.name.removeprefix(ours.name), relabel(labels), sample.value)
    return theirs


def total(source: MetricWrapperBase, **labels: str) -> float:
    """A gauge's value, a counter's total or a histogram's count, over the series with these labels."""
    [family] = source.collect()
    counts = (sample for sample in family.samples if sample.name.removeprefix(family.name) in ("", "_total", "_count"))
    return sum(sample.value for sample in counts if labels.items() <= sample.labels.items())

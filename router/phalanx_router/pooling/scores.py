"""From a classifier's logits to scores, ranks and entities."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phalanx_router.pooling.types import Floats, PooledInput, TokenSpan

# As in transformers' pipeline. The last three give a whole word one label.
Aggregation = Literal["none", "simple", "first", "average", "max"]


class LabelScore(NamedTuple):
    label: str
    score: float
    logit: float


class RankedDocument(NamedTuple):
    place: int  # among the request's documents
    score: float
    logit: float
    is_truncated: bool


class Entity(NamedTuple):
    label: str
    score: float
    start: int
    end: int
    position: int  # of its first token


def activate(logits: Floats, activation: str) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    if activation == "softmax":
        return np.exp(wide - np.logaddexp.reduce(wide, axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -wide)) if activation == "sigmoid" else wide


def label_scores(pooled: PooledInput, labels: Sequence[str], activation: str) -> list[LabelScore]:
    """Likeliest first."""
    scores = map(LabelScore, labels, activate(pooled.values, activation).tolist(), pooled.values.tolist())
    return sorted(scores, key=lambda each: -each.logit)


def rank(pooled: Sequence[PooledInput]) -> list[RankedDocument]:
    """Best first, and equals in their own order. A score is the logit's sigmoid."""
    ranked = (
        RankedDocument(place, activate(values, "sigmoid").item(), values.item(), tokens.is_truncated)
        for place, (tokens, values) in enumerate(pooled)
    )
    return sorted(ranked, key=lambda each: -each.logit)


def find_entities(
    text: str, pooled: PooledInput, labels: Sequence[str], aggregation: Aggregation, ignored: Collection[str] = ("O",)
) -> list[Entity]:
    assert pooled.tokens.spans is not None
    spans, scores = [TokenSpan(*row) for row in pooled.tokens.spans.tolist()], activate(pooled.values, "softmax")
    is_by_word, found = aggregation not in ("none", "simple"), []
    for _, group in groupby(spans, lambda span: span.word if is_by_word else span.position):
        word = list(group)
        own = scores[[span.position for span in word]]
        row = own.mean(axis=0) if aggregation == "average" else own[own.max(axis=1).argmax() * (aggregation == "max")]
        spelled = text[word[0].start : word[-1].end]  # a token may have the space before it
        start = word[-1].end - len(spelled.lstrip() or spelled)
        found.append(Entity(labels[row.argmax()], row.max().item(), start, word[-1].end, word[0].position))
    return [each for each in (found if aggregation == "none" else _merged(found)) if each.label not in ignored]


def _merged(parts: Sequence[Entity]) -> Iterator[Entity]:
    """Neighbours of one kind, unless the second is labelled as a beginning."""
    runs: list[tuple[str, list[Entity]]] = []
    for part in parts:
        kind = part.label[2:] if part.label.startswith(("B-", "I-")) else part.label
        if not runs or runs[-1][0] != kind or part.label.startswith("B-"):
            runs.append((kind, []))
        runs[-1][1].append(part)
    for kind, run in runs:
        yield run[0]._replace(label=kind, score=sum(each.score for each in run) / len(run), end=run[-1].end)

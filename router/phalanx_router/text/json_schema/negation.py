"""Writes `not` as a schema without it, for `not` itself and for `oneOf` and `if`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from phalanx_router.text.json_schema.nodes import NUMBERS, Node, kind_of

# Keywords that only derived schemas have. They are no strings, so that no user's schema can hold them.
NOT_PATTERN, NOT_TEXTS = object(), object()

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_COUNTS = {"Length": "string", "Items": "array", "Properties": "object"}


def violations(node: Node) -> Node:
    """Values that do not fit the node. It may not be all of them: some keywords, like `items`, have no opposite."""
    ways = node.derive({"anyOf": list(_ways_to_fail(node))})
    if node.keywords.get("nullable") is True:
        return node.derive({"type": list(_TYPES[1:]), "allOf": [ways]})
    return ways


def _ways_to_fail(node: Node) -> Iterator[dict[Any, Any] | Node]:
    given = node.keywords
    if "type" in given:
        yield {"type": [name for name in _TYPES if not node.kinds & (NUMBERS if name == "number" else {name})]}
    if node.constants is not None:
        yield from _other_values(list(node.constants.values()))
    for name in node.required:
        yield {"type": "object", "properties": {name: False}}
    for name in given.get("properties", ()):
        yield {"type": "object", "required": [name], "properties": {name: {"not": node.child("properties", name)}}}
    for count, kind in _COUNTS.items():
        if given.get(f"min{count}"):
            yield {"type": kind, f"max{count}": given[f"min{count}"] - 1}
        if f"max{count}" in given:
            yield {"type": kind, f"min{count}": given[f"max{count}"] + 1}
    for bound, opposite in (("Minimum", "Maximum"), ("Maximum", "Minimum")):
        if bound.lower() in given:
            yield {"type": "number", f"exclusive{opposite}": given[bound.lower()]}
        if not isinstance(given.get(f"exclusive{bound}", False), bool):
            yield {"type": "number", opposite.lower(): given[f"exclusive{bound}"]}
    if "pattern" in given:
        yield {"type": "string", NOT_PATTERN: given["pattern"]}
    if "not" in given:
        yield node.child("not")
    if "$ref" in given:
        yield {"not": node.target}
    for part in node.children("allOf"):
        yield {"not": part}
    for keyword in ("anyOf", "oneOf"):
        if keyword in given:
            yield {"allOf": [{"not": part} for part in node.children(keyword)]}


def _other_values(values: list[Any]) -> Iterator[dict[Any, Any]]:
    kinds = set(map(kind_of, values))
    yield {"enum": [each for each in (None, True, False) if not any(each is value for value in values)]}
    yield {"type": "string", NOT_TEXTS: dict.fromkeys(value for value in values if isinstance(value, str))}
    yield {"type": [name for name in ("array", "object") if name not in kinds]}
    numbers = sorted(value for value in values if kind_of(value) in NUMBERS)
    for low, high in pairwise([None, *numbers, None]):
        yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}

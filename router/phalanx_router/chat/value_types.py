"""What tools' schemas say about the types of their arguments, for formats that write strings without quotes.

It is worked out with the prompt, in a worker thread, so that no schema can hold up or break the parser.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from phalanx_router.chat.formats import JSON_TYPES, OutputFormat, TagArguments
from phalanx_router.chat.types import FunctionTool
from phalanx_router.text.json_schema.cases import Cases
from phalanx_router.text.json_schema.constraints import Case, Constraints, kinds_of, others_of
from phalanx_router.text.json_schema.nodes import NUMBERS, Node, SchemaBudget, SchemaError, kind_of, to_json
from phalanx_router.text.json_schema.numbers import NumberRange

ALL_TYPES = frozenset(JSON_TYPES.values())


@dataclass(eq=False)
class ValueType:
    types: frozenset[str] = ALL_TYPES
    scalars: set[str] | None = None  # the JSON of the constants that fit; None if nothing is known of them
    numbers: list[NumberRange] = field(default_factory=list)  # that fit besides
    members: dict[str, "ValueType"] = field(default_factory=dict)
    other_members: "ValueType | None" = None
    items: "ValueType | None" = None

    def inner(self, key: str | None) -> "ValueType":
        """Of an object's property, or with no key of a list's items."""
        return (self.items if key is None else self.members.get(key, self.other_members)) or UNKNOWN

    def allows(self, value: float | None) -> bool:
        if isinstance(value, float) and not math.isfinite(value):
            return False
        if self.scalars is None or to_json(value) in self.scalars:
            return True
        if value is None or isinstance(value, bool):
            return False
        return any(each.holds(value) and (kind_of(value) == "integer" or not each.is_whole) for each in self.numbers)


UNKNOWN = ValueType()


def parameter_types(tools: Sequence[FunctionTool], output: OutputFormat) -> dict[str, ValueType]:
    styles = [calls.arguments for calls in (output.calls, *output.other_calls)]
    if not (tags := [style for style in styles if isinstance(style, TagArguments)]):
        return {tool.name: UNKNOWN for tool in tools}
    reader = _TypeReader(is_nested=any(style.item_key for style in tags))
    return {tool.name: reader.read(tool.parameters or {}) for tool in tools}


def types_of(cases: list[Case], constraints: Constraints) -> frozenset[str]:
    kinds: set[str] = set()
    for case in cases:
        constants = constraints.constants(case)
        kinds |= kinds_of(case) if constants is None else set(map(kind_of, constants.values()))
    return frozenset("number" if kind == "fraction" else kind for kind in kinds)


def listed_names(case: Case) -> dict[str, None]:
    return dict.fromkeys(name for node in case for name in node.keywords.get("properties", ()))


class _TypeReader:
    """Reads a schema as the grammar does. One that is not strict may be wrong in any way, and is read in part."""

    def __init__(self, is_nested: bool) -> None:
        self._is_nested = is_nested
        self._budget = SchemaBudget()
        self._constraints = Constraints(self._budget)
        self._loose = Cases(self._constraints, self._budget)
        self._exact = Cases(self._constraints, self._budget, self._loose)
        self._found: dict[tuple[Case, ...], ValueType] = {}
        self._unfilled: list[tuple[ValueType, list[Case]]] = []

    def read(self, parameters: Mapping[str, Any]) -> ValueType:
        root = ValueType(members=_named_types(parameters))
        with suppress(SchemaError, RecursionError):
            self._unfilled.append((root, self._cases_of([Node(parameters)])))
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return root

    def _cases_of(self, nodes: list[Node]) -> list[Case]:
        try:
            return self._exact.of(nodes)
        except SchemaError:
            return self._loose.of(nodes)

    def _fill(self, holder: ValueType, cases: list[Case]) -> None:
        with suppress(SchemaError, RecursionError):
            objects = [case for case in cases if "object" in kinds_of(case)]
            cases_by_name: dict[str, list[Case]] = {}
            for case in objects:
                self._budget.spend(len(names := listed_names(case)), "#")
                for name in names:
                    cases_by_name.setdefault(name, []).append(case)
            for name, listing in cases_by_name.items():
                with suppress(SchemaError, RecursionError):
                    holder.members[name] = self._type_of(self._constraints.of_property(case, name) for case in listing)
            holder.other_members = self._type_of(
                [each for node in case for each in others_of(node)] for case in objects
            )
            lists = [case for case in cases if "array" in kinds_of(case)]
            holder.items = self._type_of([rest for node in case if (rest := node.items[1])] for case in lists)

    def _type_of(self, choices: Iterable[list[Node]]) -> ValueType:
        """Of a value that fits all the schemas in one of the choices."""
        cases = [case for nodes in choices for case in self._cases_of(nodes)]
        self._budget.spend(len(cases), "#")
        if not (types := types_of(cases, self._constraints)):
            return UNKNOWN
        if (key := tuple(cases)) not in self._found:
            self._found[key] = ValueType(types, *self._scalars_of(cases))
            self._unfilled += [(self._found[key], cases)] if self._is_nested else []
        return self._found[key]

    def _scalars_of(self, cases: list[Case]) -> tuple[set[str], list[NumberRange]]:
        scalars: set[str] = set()
        numbers = []
        for case in cases:
            if (constants := self._constraints.constants(case)) is not None:
                scalars.update(constants)
                continue
            kinds = kinds_of(case)
            scalars.update(to_json(word) for word in (None, True, False) if kind_of(word) in kinds)
            if kinds & NUMBERS:
                numbers.append(NumberRange.of(case, is_whole="fraction" not in kinds))
        return scalars, numbers


def _named_types(parameters: Mapping[str, Any]) -> dict[str, ValueType]:
    """All that is used of a property whose schema cannot be read."""
    properties = parameters.get("properties")
    return {
        name: ValueType(frozenset({schema["type"]}))
        for name, schema in (properties.items() if isinstance(properties, Mapping) else ())
        if isinstance(schema, Mapping) and isinstance(schema.get("type"), str) and schema["type"] in ALL_TYPES
    }

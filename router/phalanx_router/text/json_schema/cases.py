"""Removes the keywords that combine schemas, leaving cases: lists of plain schemas that a value must all fit.

A value that fits a case fits the schema. The reverse can fail only where a schema is negated.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from phalanx_router.text.json_schema.constraints import PLAIN_KEYWORDS, Case, Constraints, kinds_of, required_of
from phalanx_router.text.json_schema.negation import violations
from phalanx_router.text.json_schema.nodes import NUMBERS, Node, SchemaBudget, SchemaError
from phalanx_router.text.json_schema.numbers import NumberRange

MAX_CASES = 4096  # of one value

_LOOKED_DEEP = 3  # levels of required properties that are searched for a contradiction


class Cases:
    def __init__(self, constraints: Constraints, budget: SchemaBudget, loose: "Cases | None" = None) -> None:
        """Without `loose` it leaves out negations, so its cases cover every value that fits, and can prove that
        there is none. With it they are enforced."""
        self._constraints, self._budget = constraints, budget
        self._loose, self._is_loose = loose or self, loose is None
        self._found: dict[Node, list[Case] | None] = {}  # None while it is being worked out
        self._violations: dict[Node, Node] = {}
        self._conditions: set[Node] = set()  # derived schemas, which name properties without evaluating them

    def of(self, nodes: Iterable[Node]) -> list[Case]:
        cases: list[Case] = [()]
        for node in nodes:
            cases = self._product(cases, self._of(node), node)
        return cases

    def _of(self, node: Node) -> list[Case]:
        if node not in self._found:
            self._found[node] = None
            self._found[node] = self._expand(node)
        if (cases := self._found[node]) is None:
            raise SchemaError(node.pointer, "its references are circular")
        return cases

    def _expand(self, node: Node) -> list[Case]:
        self._budget.spend(4 + len(node.keywords), node.pointer)
        node.check_supported()
        cases: list[Case] = [()]
        for choice in self._choices(node):
            cases = self._product(cases, choice, node)
        if "unevaluatedProperties" in node.keywords and not self._is_loose:
            cases = [self._closed(case, node) for case in cases]
        if node.keywords.get("nullable") is True:  # OpenAPI 3.0's way to allow null
            cases = [*cases, (node.derive({"type": "null"}),)]
        return cases

    def _choices(self, node: Node) -> Iterator[list[Case]]:
        """One case of each must hold. They come in the schema's order, which is then the order of the properties."""
        given = node.keywords
        if "properties" not in given:
            yield self._own(node)
        for keyword in given:
            if keyword == "properties":
                yield self._own(node)
            elif keyword == "$ref":
                yield self._of(node.target)
            elif keyword == "allOf":
                yield from map(self._of, node.children(keyword))
            elif keyword == "anyOf" or (keyword == "oneOf" and self._is_loose):
                yield self._any_of(node.children(keyword))
            elif keyword == "oneOf":
                yield self._one_of(node)
            elif self._is_loose:
                continue
            elif keyword == "not":
                yield self._not(node.child(keyword))
            elif keyword == "if" and ("then" in given or "else" in given):
                then, otherwise = (self.of([node.child(key)] if key in given else []) for key in ("then", "else"))
                met = self._product(self._of(node.child("if")), then, node)
                yield met + self._product(self._not(node.child("if")), otherwise, node)
            elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                for name, needs in given[keyword].items():
                    need = {"required": needs} if isinstance(needs, list) else node.child(keyword, name)
                    absent = node.derive({"properties": {name: False}})
                    self._conditions.add(absent)
                    yield [(absent,), *self._of(node.derive({"required": [name], "allOf": [need]}))]

    def _own(self, node: Node) -> list[Case]:
        """Constant arrays and objects become schemas, which other keywords can then be combined with."""
        if PLAIN_KEYWORDS.isdisjoint(node.keywords):
            return [()]
        if node.constants is None:
            return [(node,)]
        self._budget.spend(len(node.constants), node.pointer)
        compound = [
            node.derive(_spelled_out(each)) for each in node.constants.values() if isinstance(each, list | dict)
        ]
        self._conditions.update(compound)
        if not compound:
            return [(node,)]
        plain = {key: value for key, value in node.keywords.items() if key not in ("const", "enum")}
        rest = node.derive(plain)
        return [(node,), *((each, rest) for each in compound)]

    def _any_of(self, nodes: list[Node]) -> list[Case]:
        cases: dict[Case, None] = {}
        for node in nodes:
            self._budget.spend(len(self._of(node)), node.pointer)
            cases |= dict.fromkeys(self._of(node))
        return list(cases)

    def _not(self, node: Node) -> list[Case]:
        if node not in self._violations:
            self._violations[node] = violations(node)
            self._budget.spend(4 * len(self._violations[node].children("anyOf")), node.pointer)
            self._conditions.update(self._violations[node].children("anyOf"))
        return self._of(self._violations[node])

    def _one_of(self, node: Node) -> list[Case]:
        branches = node.children("oneOf")
        listed = [text for branch in branches for text in branch.constants or ()]
        if all(branch.constants for branch in branches) and len(listed) == len(set(listed)):
            return self._any_of(branches)
        shared: list[Case] = self._own(node)
        # pydantic leaves a tag that has a default out of `required`, and yet cannot choose a branch without it.
        tag = node.keywords.get("discriminator")
        if isinstance(tag, Mapping) and isinstance(tag.get("propertyName"), str):
            shared = self._product(shared, [(node.derive({"required": [tag["propertyName"]]}),)], node)
        found = []
        for branch in branches:
            cases = alone = self._product(self._of(branch), shared, node)
            for other in branches:
                if other is not branch:
                    cases = [each for case in cases for each in self._without(case, other)]
            if not cases and not all(self._loose._is_impossible(case) for case in alone):
                raise SchemaError(branch.pointer, "it overlaps another branch of oneOf; use anyOf")
            found += cases
        return found

    def _without(self, case: Case, other: Node) -> list[Case]:
        if all(self._loose._is_impossible(case + theirs) for theirs in self._loose._of(other)):
            return [case]
        return self._product([case], self._not(other), other, is_pruned=True)

    def _closed(self, case: Case, node: Node) -> Case:
        members = [member for member in case if member not in self._conditions]
        if any("additionalProperties" in member.keywords for member in members):
            return case
        named = {
            keyword: {name: True for member in members for name in member.keywords.get(keyword, ())}
            for keyword in ("properties", "patternProperties")
        }
        self._budget.spend(len(named["properties"]), node.pointer)
        return (*case, node.derive({**named, "additionalProperties": node.child("unevaluatedProperties")}))

    def _product(self, left: list[Case], right: list[Case], node: Node, is_pruned: bool = False) -> list[Case]:
        if left == [()] or right == [()]:
            return right if left == [()] else left
        is_pruned = not self._is_loose and (is_pruned or min(len(left), len(right)) > 1)
        cases: dict[Case, None] = {}
        for first in left:
            for second in right:
                case = tuple(dict.fromkeys(first + second))
                self._budget.spend(len(case), node.pointer)
                if kinds_of(case) and not (is_pruned and self._loose._is_impossible(case)):
                    cases[case] = None
            if len(cases) > MAX_CASES:
                raise SchemaError(node.pointer, f"its alternatives combine in more than {MAX_CASES} ways")
        return list(cases)

    def _is_impossible(self, case: Case, depth: int = _LOOKED_DEEP) -> bool:
        """False if in doubt."""
        if not case:
            return False
        self._budget.spend(2 + len(case), case[0].pointer)
        if (constants := self._constraints.constants(case, is_loose=True)) is not None:
            return not constants
        kinds = kinds_of(case)
        if kinds & NUMBERS and NumberRange.of(case, "fraction" not in kinds).is_empty:
            kinds -= NUMBERS
        if kinds != {"object"} or not depth:
            return not kinds
        return any(
            all(self._is_impossible(each, depth - 1) for each in self.of(self._constraints.of_property(case, name)))
            for name in required_of(case)
        )


def _spelled_out(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}

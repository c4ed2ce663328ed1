"""What the plain schemas of one case say together: the types, constants and strings allowed, and each property."""

from functools import partial
from typing import Any

from phalanx_router.text.json_schema import terms
from phalanx_router.text.json_schema.formats import format_term
from phalanx_router.text.json_schema.negation import NOT_PATTERN, NOT_TEXTS
from phalanx_router.text.json_schema.nodes import KINDS, NUMBERS, Node, SchemaBudget, kind_of
from phalanx_router.text.json_schema.numbers import NumberRange
from phalanx_router.text.json_schema.patterns import MAX_PATTERN_CHARACTERS, PatternError, parse_pattern
from phalanx_router.text.json_schema.terms import ANY_CHARACTER, ANYTHING, Term

Case = tuple[Node, ...]

PLAIN_KEYWORDS = frozenset(
    {"type", "const", "enum", "minLength", "maxLength", "pattern", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"}
    | {"properties", "patternProperties", "additionalProperties", "propertyNames"}
    | {"required", "minProperties", "maxProperties"}
)
_STEPS_PER_CHARACTER, _STEPS_PER_UNICODE_SET = 8, 200  # of a pattern


def kinds_of(case: Case) -> frozenset[str]:
    return KINDS.intersection(*(node.kinds for node in case))


def required_of(case: Case) -> dict[str, None]:
    return dict.fromkeys(name for node in case for name in node.required)


def counts_of(case: Case, what: str) -> tuple[int, int | None]:
    """The least and the most Length, Items or Properties."""
    least, most = ([int(n.keywords[key]) for n in case if key in n.keywords] for key in (f"min{what}", f"max{what}"))
    return max(least, default=0), min(most, default=None)


class Constraints:
    def __init__(self, budget: SchemaBudget) -> None:
        self._budget = budget
        self._patterns: dict[str, Term] = {}

    def pattern(self, source: str, node: Node, keyword: str) -> Term:
        if source not in self._patterns:
            num_sets = source.lower().count("\\p")
            steps = _STEPS_PER_CHARACTER * min(len(source), MAX_PATTERN_CHARACTERS) + _STEPS_PER_UNICODE_SET * num_sets
            self._budget.spend(steps, node.pointer)
            try:
                self._patterns[source] = parse_pattern(source)
            except PatternError as error:
                raise node.error(keyword, str(error)) from None
        return self._patterns[source]

    def matches(self, term: Term, text: str, node: Node) -> bool:
        return term is ANYTHING or terms.matches(term, text, partial(self._budget.spend, pointer=node.pointer))

    def strings(self, case: Case) -> Term:
        """Those that fit, constants aside."""
        parts = [terms.repeat(ANY_CHARACTER, *counts_of(case, "Length")), *self._patterns_of(case)]
        for node in case:
            if known := format_term(node.keywords.get("format", ""), "pattern" in node.keywords):
                parts.append(known)
            if excluded := node.keywords.get(NOT_TEXTS):
                self._budget.spend(len(excluded), node.pointer)
                parts.append(terms.complement(terms.either(*map(terms.text, excluded))))
        return terms.both(*parts)

    def _patterns_of(self, case: Case) -> list[Term]:
        found = []
        for node in case:
            if "pattern" in node.keywords:
                found.append(self.pattern(node.keywords["pattern"], node, "pattern"))
            if NOT_PATTERN in node.keywords:
                found.append(terms.complement(self.pattern(node.keywords[NOT_PATTERN], node, "pattern")))
        return found

    def constants(self, case: Case, is_loose: bool = False) -> dict[str, Any] | None:
        """The scalars that fit, by their JSON, if the case lists them."""
        lists = sorted((node.constants for node in case if node.constants is not None), key=len)
        if not lists:
            return None
        self._budget.spend(len(lists[0]) * len(case), case[0].pointer)
        shared = {text: value for text, value in lists[0].items() if all(text in others for others in lists[1:])}
        if not shared:
            return shared
        kinds, numbers = kinds_of(case) - {"array", "object"}, NumberRange.of(case, is_whole=False)
        # Our formats are narrower than the standard's, so they prove nothing about what another validator accepts.
        strings = terms.both(*self._patterns_of(case)) if is_loose else self.strings(case)

        def fits(value: Any) -> bool:
            if (kind := kind_of(value)) not in kinds:
                return False
            if kind == "string":
                return not any(value in n.keywords.get(NOT_TEXTS, ()) for n in case) and self.matches(
                    strings, value, case[0]
                )
            return kind not in NUMBERS or numbers.holds(value)

        return {text: value for text, value in shared.items() if fits(value)}

    def of_property(self, case: Case, name: str) -> list[Node]:
        found = []
        for node in case:
            self._budget.spend(1, node.pointer)
            own = [node.child("properties", name)] if name in node.keywords.get("properties", ()) else []
            for source in node.keywords.get("patternProperties", ()):
                if self.matches(self.pattern(source, node, "patternProperties"), name, node):
                    own.append(node.child("patternProperties", source))
            found += own or others_of(node)
        return found


def others_of(node: Node) -> list[Node]:
    """What a property must fit if the node neither lists it nor has a pattern for it."""
    return [node.child("additionalProperties")] if "additionalProperties" in node.keywords else []

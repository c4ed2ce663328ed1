"""Writes the Lark rules for the JSON that fits a schema.

JSON is on one line with fixed separators: given a free choice of white space, a model can spend its answer on it.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import Protocol

from phalanx_router.text.json_schema import terms
from phalanx_router.text.json_schema.cases import Cases
from phalanx_router.text.json_schema.constraints import Case, Constraints, counts_of, kinds_of, others_of, required_of
from phalanx_router.text.json_schema.nodes import NUMBERS, Node, SchemaBudget, SchemaError
from phalanx_router.text.json_schema.numbers import NumberRange
from phalanx_router.text.json_schema.rules import Rule, Rules
from phalanx_router.text.json_schema.terms import ANY_CHARACTER, MAX_COUNT, NOTHING, Term, TermWriter, literal

MAX_UNIQUE_VALUES = 64  # a rule's parameter has one bit for each

_MOST_OVERLAPPING_PATTERNS = 4
_WORDS = {"null": ["null"], "boolean": ["true", "false"]}
_OPENINGS = ("{", ", ")  # of an object's first property, and of a later one
_COMMA, _END_OF_ARRAY = '", "', '"]"'


class LarkOutput(Protocol):
    def rule(self, body: str) -> str: ...
    def terminal(self, body: str) -> str: ...
    def define(self, name: str, body: str) -> None: ...


class SchemaCompiler:
    def __init__(self, output: LarkOutput, budget: SchemaBudget, try_out: Callable[[str, str], None]) -> None:
        """`try_out` is given a pointer and a rule's body, for each place that the trial process must check."""
        self._output, self._budget, self._try_out = output, budget, try_out
        self.constraints = Constraints(budget)
        self.cases = Cases(self.constraints, budget, loose=Cases(self.constraints, budget))
        self._rules = Rules(budget, output.define, try_out)
        self._in_json, self._raw = TermWriter(output.terminal, is_json=True), TermWriter(output.terminal, is_json=False)
        self._values: dict[tuple[Case, ...], Rule] = {}
        self._containers: dict[tuple[str, Case], Rule] = {}
        self._unfilled: list[tuple[Rule, list[Case]]] = []

    def json(self, node: Node) -> str:
        return self.json_of(self.cases.of([node]), node.pointer)

    def json_of(self, cases: list[Case], pointer: str) -> str:
        return self._rules.write(self._filled(cases, pointer))

    def fault_of(self, cases: list[Case], pointer: str) -> SchemaError | None:
        """Why no value fits, if none does. It writes nothing."""
        return self._rules.fault_of(self._filled(cases, pointer))

    def raw_string(self, cases: list[Case], pointer: str) -> str | None:
        """A terminal for the text of the strings that fit, if any do, with no quotes or escapes."""
        listed, free = self._strings(cases)
        if (term := terms.either(*map(terms.text, listed), free)) is NOTHING:
            return None
        name = self._output.terminal(self._raw.write(term))
        if _is_doubtful(free):
            self._try_out(pointer, name)
        return name

    def _filled(self, cases: list[Case], pointer: str) -> Rule:
        start = self._rule_of(cases, pointer)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return start

    def _strings(self, cases: list[Case]) -> tuple[list[str], Term]:
        """The strings that fit: those that are listed, and the others."""
        listed, free = [], []
        for case in cases:
            if (constants := self.constraints.constants(case)) is not None:
                listed += [value for value in constants.values() if isinstance(value, str)]
            elif "string" in kinds_of(case):
                free.append(self.constraints.strings(case))
        return listed, terms.either(*free)

    def _value(self, nodes: Iterable[Node], pointer: str) -> Rule:
        nodes = list(nodes)
        return self._rule_of(self.cases.of(nodes), nodes[0].pointer if nodes else pointer)

    def _rule_of(self, cases: list[Case], pointer: str) -> Rule:
        key = tuple(cases)
        self._budget.spend(len(cases), pointer)
        if key not in self._values or not cases:
            self._values[key] = self._rules.new(pointer)
            self._unfilled.append((self._values[key], cases))
        return self._values[key]

    def _fill(self, rule: Rule, cases: list[Case]) -> None:
        scalars: list[str] = []
        stepped: list[str] = []
        is_doubtful = False
        for case in cases:
            if (constants := self.constraints.constants(case)) is not None:
                scalars += map(literal, constants)
                continue
            kinds = kinds_of(case)
            scalars += [literal(word) for kind, words in _WORDS.items() if kind in kinds for word in words]
            if "string" in kinds and (strings := self.constraints.strings(case)) is not NOTHING:
                scalars.append(rf'"\"" {self._in_json.write(strings)} "\""')
                is_doubtful |= _is_doubtful(strings)
            if kinds & NUMBERS and not (numbers := NumberRange.of(case, "fraction" not in kinds)).is_empty:
                if numbers.steps:
                    stepped.append(self._output.rule(numbers.stepped_rule()))
                else:
                    self._budget.spend(8, rule.pointer)
                    scalars.append(numbers.terminal(self._output.terminal))
            for kind, fill in (("array", self._fill_array), ("object", self._fill_object)):
                if kind in kinds:
                    if (kind, case) not in self._containers:
                        self._containers[kind, case] = self._rules.new(rule.pointer)
                        fill(self._containers[kind, case], case)
                    self._rules.add(rule, self._containers[kind, case])
        leaves = stepped + ([self._output.terminal(" | ".join(dict.fromkeys(scalars)))] if scalars else [])
        if is_doubtful or stepped:
            rule.trial = " | ".join(leaves + ['"["'] * bool(rule.options))
        for leaf in leaves:
            self._rules.add(rule, leaf)

    def _fill_array(self, rule: Rule, case: Case) -> None:
        least, most = counts_of(case, "Items")
        if least > min(MAX_COUNT, MAX_COUNT if most is None else most):
            return
        unique = next((node for node in case if node.keywords.get("uniqueItems")), None)
        if unique and (most is None or most > 1):
            self._fill_set(rule, case, unique)
            return
        layouts = [node.items for node in case]
        num_placed = max((len(first) for first, _ in layouts), default=0)
        for index in range(num_placed + 1):
            opening = [_COMMA] if index else ['"["']
            if index >= least:
                self._rules.add(rule, *([] if index else opening), _END_OF_ARRAY)
            if index == most:
                return
            schemas = (first[index] if index < len(first) else rest for first, rest in layouts)
            item = self._value(filter(None, schemas), rule.pointer)
            if index == num_placed:
                more = _repeated([_COMMA, item], least - index - 1, None if most is None else most - index - 1)
                self._rules.add(rule, *opening, item, *more, _END_OF_ARRAY)
            else:
                self._rules.add(rule, *opening, item, rest := self._rules.new(rule.pointer))
                rule = rest

    def _fill_set(self, rule: Rule, case: Case, unique: Node) -> None:
        values: dict[str, object] = {}
        is_listed = not any(node.items[0] for node in case)
        for each in self.cases.of(filter(None, (node.items[1] for node in case))):
            if (constants := self.constraints.constants(each)) is None:
                is_listed &= kinds_of(each) <= _WORDS.keys()
                constants = {word: word for kind, words in _WORDS.items() if kind in kinds_of(each) for word in words}
            values |= constants
        if not is_listed or len(values) > MAX_UNIQUE_VALUES:
            problem = (
                f"only items from an enum of up to {MAX_UNIQUE_VALUES} values can be kept unique; use a plain list"
            )
            raise unique.error("uniqueItems", problem)
        least, most = counts_of(case, "Items")
        if not least:
            self._rules.add(rule, '"["', _END_OF_ARRAY)
        if not values or least > len(values):
            return
        rest, room = self._rules.new(rule.pointer).name, min(len(values), most or len(values))
        options = [f"{_END_OF_ARRAY} %if bit_count_ge(_, {least})"]
        for bit, value in enumerate(map(literal, values)):
            self._rules.add(rule, '"["', value, f"{rest}::{1 << bit:#x}")
            options.append(
                f"{_COMMA} {value} {rest}::set_bit({bit}) %if and(bit_clear({bit}), bit_count_lt(_, {room}))"
            )
        self._output.define(f"{rest}::_", " | ".join(options))

    def _fill_object(self, rule: Rule, case: Case) -> None:
        """Listed properties come in order, then any others.

        A name is one lexeme with the brace or comma before it, so that no comma is allowed which nothing can follow.
        """
        required = required_of(case)
        limits = [node.child("propertyNames") for node in case if "propertyNames" in node.keywords]
        allowed, free = self._strings(self.cases.of(limits))
        names = dict.fromkeys([*(n for node in case for n in node.keywords.get("properties", ())), *required, *allowed])
        others = self._other_properties(case, names, free, rule.pointer)
        least, most = counts_of(case, "Properties")
        highest = max(least, 1) if most is None else most  # that is worth telling from a higher count
        by_count = {0: rule}  # the rule for what follows that many properties
        listed = set(allowed)
        for name in names:
            is_allowed = not limits or name in listed or self.constraints.matches(free, name, limits[0])
            nodes = self.constraints.of_property(case, name) if is_allowed else [limits[0].derive({"enum": []})]
            value = self._value(nodes, rule.pointer)
            following: dict[int, Rule] = {}
            for count, current in by_count.items():
                steps: list[tuple[int, list[str | Rule]]] = [] if name in required else [(count, [])]
                if count != most:
                    steps.append(
                        (min(count + 1, highest), [literal(f"{_OPENINGS[count > 0]}{literal(name)}: "), value])
                    )
                for reached, symbols in steps:
                    if reached not in following:
                        following[reached] = self._rules.new(rule.pointer)
                    self._rules.add(current, *symbols, following[reached])
            by_count = following
        for count, current in by_count.items():
            if count >= least:
                self._rules.add(current, '"}"' if count else '"{}"')
            if others and count != most and least <= min(MAX_COUNT, MAX_COUNT if most is None else most):
                more = _repeated([others[1]], least - count - 1, None if most is None else most - count - 1)
                self._rules.add(current, others[count > 0], *more, '"}"')

    def _other_properties(self, case: Case, names: Iterable[str], free: Term, pointer: str) -> list[Rule]:
        """A rule for one as the first property and a rule for one as a later property, if there can be any."""
        kinds = [(term, self._value(nodes, pointer)) for term, nodes in self._by_pattern(case) if self.cases.of(nodes)]
        unlisted = terms.both(free, terms.complement(terms.either(*map(terms.text, names))))
        kinds = [(keys, value) for term, value in kinds if (keys := terms.both(unlisted, term)) is not NOTHING]
        rules = [self._rules.new(pointer) for _ in _OPENINGS] if kinds else []
        for rule, opening in zip(rules, _OPENINGS, strict=False):
            start = literal(opening + '"')
            written = [self._output.terminal(rf'{start} {self._in_json.write(keys)} "\": "') for keys, _ in kinds]
            for key, (_, value) in zip(written, kinds, strict=True):
                self._rules.add(rule, key, value)
            if _is_doubtful(free) or any("patternProperties" in node.keywords for node in case):
                is_needed = counts_of(case, "Properties")[0] > len(list(names))
                rule.trial = " | ".join(written + ['"}"'] * (not is_needed))
        return rules

    def _by_pattern(self, case: Case) -> Iterator[tuple[Term, list[Node]]]:
        """Splits names by the patterns that they match. Where there are many, a name may match only one."""
        patterns = {
            source: self.constraints.pattern(source, node, "patternProperties")
            for node in case
            for source in node.keywords.get("patternProperties", ())
        }
        for size in range(len(patterns) + 1 if len(patterns) <= _MOST_OVERLAPPING_PATTERNS else 2):
            for matched in combinations(patterns, size):
                nodes = []
                for node in case:
                    self._budget.spend(len(patterns), node.pointer)
                    own = [source for source in matched if source in node.keywords.get("patternProperties", ())]
                    nodes += [node.child("patternProperties", source) for source in own] or others_of(node)
                unmatched = terms.either(*(term for source, term in patterns.items() if source not in matched))
                yield terms.both(*map(patterns.__getitem__, matched), terms.complement(unmatched)), nodes


def _repeated(symbols: list[str | Rule], least: int, most: int | None) -> list[str | Rule]:
    if most == 0:
        return []
    return ["(", *symbols, f"){{{max(least, 0)},{'' if most is None else min(most, MAX_COUNT)}}}"]


def _is_doubtful(strings: Term) -> bool:
    """Whether there is more to it than a length."""
    return strings is not NOTHING and not (strings.kind == "repeat" and strings.parts == (ANY_CHARACTER,))

"""Lark rules that may refer to each other, written out without those that no text can match.

One such rule left in would let a model begin something that it cannot finish.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from phalanx_router.text.json_schema.nodes import SchemaBudget, SchemaError
from phalanx_router.text.json_schema.terms import NOTHING

_LINKS_AT_ONCE = 100


@dataclass(eq=False)
class Rule:
    number: int
    pointer: str
    options: list[tuple[str, list["Rule"]]] = field(default_factory=list)  # each with the rules that it uses
    trial: str = ""  # its terminals, if only llguidance can tell whether they match anything, and at what cost
    is_possible: bool = False
    is_written: bool = False

    @property
    def name(self) -> str:
        return f"r_v{self.number}"


class Rules:
    def __init__(
        self, budget: SchemaBudget, define: Callable[[str, str], None], try_out: Callable[[str, str], None]
    ) -> None:
        self._budget, self._define, self._try_out = budget, define, try_out
        self._num_rules = 0
        self._unsettled: list[Rule] = []

    def new(self, pointer: str) -> Rule:
        self._num_rules += 1
        self._unsettled.append(Rule(self._num_rules, pointer))
        return self._unsettled[-1]

    def add(self, rule: Rule, *symbols: str | Rule) -> None:
        text = " ".join(symbol if isinstance(symbol, str) else symbol.name for symbol in symbols)
        self._budget.spend(4 + len(text) // 16, rule.pointer)
        rule.options.append((text, [symbol for symbol in symbols if isinstance(symbol, Rule)]))

    def fault_of(self, rule: Rule) -> SchemaError | None:
        self._settle()
        return None if rule.is_possible else _explained(rule)

    def write(self, start: Rule) -> str:
        if fault := self.fault_of(start):
            raise fault
        waiting, written = [start], []
        while waiting:
            if (rule := waiting.pop()).is_written:
                continue
            options = {text: used for text, used in rule.options if all(each.is_possible for each in used)}
            self._define(rule.name, " | ".join(options))
            if rule.trial:
                self._try_out(rule.pointer, rule.trial)
            rule.is_written = True
            written.append(rule)
            waiting += [each for used in options.values() for each in used]
        if len(written) <= 4 * _LINKS_AT_ONCE:
            return start.name
        # llguidance recurses into each rule that is new to it, and an object is a chain as long as its properties.
        # An option that matches nothing leads it through the chains from their ends, a few links at a time.
        links = sorted(written, key=lambda rule: -rule.number)[::_LINKS_AT_ONCE]
        name = self.new(start.pointer).name
        self._define(name, f"/{NOTHING.source}/ {' '.join(link.name for link in links)} | {start.name}")
        return name

    def _settle(self) -> None:
        """A rule is possible once all the rules in one of its options are."""
        users: dict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
        found = []
        for rule in self._unsettled:
            for _, used in rule.options:
                missing = {each for each in used if not each.is_possible}
                found += [] if missing else [rule]
                for each in missing:
                    users[each].append((rule, missing))
        while found:
            (rule := found.pop()).is_possible = True
            for user, missing in users.pop(rule, ()):
                missing.remove(rule)
                found += [] if missing else [user]
        self._unsettled.clear()


def _explained(rule: Rule) -> SchemaError:
    seen = set()
    while rule.options and rule not in seen:
        seen.add(rule)
        rule = next(each for each in rule.options[0][1] if not each.is_possible)
    return SchemaError(rule.pointer, "it must hold itself, without end" if rule.options else "no value fits it")

"""The grammar of one call's arguments, in the way that the model writes them.

The schema compiler splits a schema into cases and writes JSON. This puts other spellings around it. Whatever a
grammar here allows, the parser has to read as a value that fits the schema.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from phalanx_router.chat.formats import LiteralArguments, TagArguments, dumps
from phalanx_router.chat.lexemes import ANY_TEXT, Lexemes
from phalanx_router.chat.patterns import KEY, pattern
from phalanx_router.chat.value_types import ALL_TYPES, listed_names, types_of
from phalanx_router.errors import quoted
from phalanx_router.text.grammars import literal
from phalanx_router.text.json_schema.constraints import Case, kinds_of, others_of, required_of
from phalanx_router.text.json_schema.nodes import Node, SchemaError, pointer_step

_ABOUT_ALL_KEYS = ("minProperties", "maxProperties", "patternProperties", "propertyNames")
_ABOUT_ALL_ITEMS = ("minItems", "maxItems", "prefixItems", "uniqueItems")
_BARE_KEY = re.compile(r"[\w$@.-]([\w$@./ -]*[\w$@./-])?")  # that the parser reads without quotes
_BRACKETS = {"array": "[", "object": "{"}


def argument_grammar(lexemes: Lexemes, style: LiteralArguments | TagArguments) -> "ArgumentGrammar":
    if isinstance(style, TagArguments):
        return _Tags(lexemes, style)
    if style.quote:
        return _RawQuoted(lexemes, style.quote)
    return ArgumentGrammar(lexemes) if style.is_json else _Keywords(lexemes)


class ArgumentGrammar:
    """As JSON."""

    def __init__(self, lexemes: Lexemes) -> None:
        self._lexemes, self._builder, self._schemas = lexemes, lexemes.builder, lexemes.builder.schemas

    @cached_property
    def unchecked(self) -> str:
        """Well-formed arguments, whatever they are."""
        return self.checked("", {"type": "object"})

    def checked(self, tool: str, parameters: Mapping[str, Any]) -> str:
        with self._builder.parameters_of(tool, parameters) as root:
            cases = self._schemas.cases.of([root])
            if fault := self._schemas.fault_of(cases, root.pointer):
                raise fault
            return self._arguments([case for case in self._possible(cases) if "object" in kinds_of(case)])

    def _arguments(self, cases: list[Case]) -> str:
        return self._json(cases)

    def _json(self, cases: list[Case]) -> str:
        return self._schemas.json_of(cases, _pointer_of(cases))

    def _possible(self, cases: list[Case]) -> list[Case]:
        """A model could begin one of the others, and never finish it."""
        return [case for case in cases if not self._schemas.fault_of([case], _pointer_of([case]))]

    def _either(self, bodies: list[str]) -> str:
        return self._builder.rule(" | ".join(bodies))


class _MemberByMember(ArgumentGrammar, ABC):
    """Listed properties come in order. Others are offered only if none is listed."""

    @abstractmethod
    def _member(self, key: str | None, cases: list[Case]) -> str:
        """A key, or any key, and a value that fits one of the cases."""

    def _names(self, case: Case) -> list[str]:
        return list(listed_names(case) | required_of(case))

    def _members(self, case: Case, separator: str) -> str:
        for node, keyword in _uses(case, _ABOUT_ALL_KEYS):
            raise node.error(keyword, "this model does not write its arguments as JSON")
        rule, gap = self._builder.rule, literal(separator) if separator else ""
        names, required = self._names(case), required_of(case)
        if not names and (others := self._of_property(case, None)):
            member = self._member(None, others)
            return rule(f"({member} ({gap} {member})*)?")
        first = later = rule('""')  # the rest of the members, with none before them and with some
        for name in reversed(names):
            if cases := self._of_property(case, name):
                member, may_skip = self._member(name, cases), name not in required
                first = rule(f"{member} {later}" + (f" | {first}" if may_skip else ""))
                later = rule(f"{gap} {member} {later}" + (f" | {later}" if may_skip else ""))
        return first

    def _of_property(self, case: Case, name: str | None) -> list[Case]:
        """With no name, of one that is not listed. Empty if no value fits."""
        if name is None:
            nodes = [each for node in case for each in others_of(node)]
        else:
            nodes = self._schemas.constraints.of_property(case, name)
        cases = self._schemas.cases.of(nodes)
        return cases if self._possible(cases) else []

    def _spell(self, text: str, key: str | None = None, after: str = "") -> str:
        return self._lexemes.spell(text, {} if key is None else {KEY: key}, after)

    def _narrowed(self, cases: list[Case], types: frozenset[str]) -> list[Case]:
        """To the values that have one of these types."""
        only = Node({"type": sorted(types)}, _pointer_of(cases))
        return self._possible([case if kinds_of(case) <= only.kinds else (*case, only) for case in cases])

    def _raw_string(self, cases: list[Case]) -> str | None:
        return ANY_TEXT if () in cases else self._schemas.raw_string(cases, _pointer_of(cases))


class _Keywords(_MemberByMember):
    """As in Python, with JSON for values."""

    def _arguments(self, cases: list[Case]) -> str:
        return self._either([f'"(" {self._members(case, ", ")} ")"' for case in cases])

    def _member(self, key: str | None, cases: list[Case]) -> str:
        written = key if key is None or _BARE_KEY.fullmatch(key) else dumps(key)
        return f"{self._spell(f'{KEY}=', written)} {self._json(cases)}"


class _Tags(_MemberByMember):
    def __init__(self, lexemes: Lexemes, tags: TagArguments) -> None:
        super().__init__(lexemes)
        self._tags = tags

    def _arguments(self, cases: list[Case]) -> str:
        self._check_types_agree(cases)
        return self._either([self._members(case, "") for case in cases])

    def _check_types_agree(self, cases: list[Case]) -> None:
        """The parser gives a value its type before it knows which case the call is."""
        seen: dict[str, frozenset[str]] = {}
        for case in cases if len(cases) > 1 else ():
            for name in listed_names(case):
                types = types_of(values := self._of_property(case, name), self._schemas.constraints)
                if types and seen.setdefault(name, types) != types and "string" in types | seen[name]:
                    problem = "its type differs between alternatives, and this model writes strings without quotes"
                    raise SchemaError(_pointer_of(values), problem)

    def _member(self, key: str | None, cases: list[Case]) -> str:
        tags, bodies = self._tags, []
        if key is not None:
            self._check_key(key)
        types = types_of(cases, self._schemas.constraints)
        if text := self._raw_string(cases):
            value = self._spell(tags.closing, key, after=self._unmistakable(text, cases, types))
            bodies.append(f"{self._spell(tags.opening, key)} {value}")
        if () in cases and not tags.typed_openings:  # any other value is among the strings already
            return self._either(bodies)
        for opening in sorted({tags.opening_of(each) for each in types - {"string"}}):
            named = frozenset(each for each in types - {"string"} if tags.opening_of(each) == opening)
            if narrowed := self._narrowed(cases, named):
                bodies.append(f"{self._spell(opening, key)} {self._json(narrowed)} {self._spell(tags.closing, key)}")
        return self._either(bodies)

    def _check_key(self, key: str) -> None:
        opening = self._tags.opening.lstrip()
        match = pattern(opening, exact=True).whole.fullmatch(opening.replace(KEY, key))
        if not match or match["key"].strip() != key:
            raise SchemaError(f"#/properties{pointer_step(key)}", f"this model cannot write the name {quoted(key)}")

    def _unmistakable(self, text: str, cases: list[Case], types: frozenset[str]) -> str:
        """Those of the strings that the parser reads back as they are, or as another value that fits."""
        tags, starts = self._tags, []
        if () not in cases:
            starts += [
                sign for each, sign in _BRACKETS.items() if each in types and tags.opening_of(each) == tags.opening
            ]
        if tags.item_key and (lead := tags.opening.strip().partition(KEY)[0]):
            starts.append(lead)
        # The parser takes a closing tag with any key in it.
        end = tags.closing.strip().partition(KEY)[0] or tags.closing
        if not tags.escape:
            return self._lexemes.without([end], text, starts)
        bare = self._lexemes.without([end], text, [*starts, tags.escape.open])
        escaped = self._lexemes.without([end, tags.escape.close], text, starts)
        return self._builder.terminal(f"{bare} | {literal(tags.escape.open)} {escaped} {literal(tags.escape.close)}")


class _RawQuoted(_MemberByMember):
    """As Gemma writes them. What that cannot say is offered as JSON, which the parser takes anywhere."""

    def __init__(self, lexemes: Lexemes, quote: str) -> None:
        super().__init__(lexemes)
        self._quote = quote
        self._values: dict[tuple[Case, ...], str] = {}

    def _arguments(self, cases: list[Case]) -> str:
        return self._value(cases)

    def _names(self, case: Case) -> list[str]:
        return sorted(super()._names(case), key=str.lower)  # as the template has them

    def _member(self, key: str | None, cases: list[Case]) -> str:
        return f"{self._spell(f'{KEY}:', key)} {self._value(cases)}"

    def _value(self, cases: list[Case]) -> str:
        if (key := tuple(cases)) not in self._values:
            self._values[key] = name = f"quoted_{len(self._values)}"  # first, since a schema may hold itself
            self._builder.define(name, " | ".join(self._spellings(cases)))
        return self._values[key]

    def _spellings(self, cases: list[Case]) -> list[str]:
        bodies = []
        if text := self._raw_string(cases):
            inside = self._lexemes.without([self._quote], text)
            bodies.append(f"{self._spell(self._quote)} {self._spell(self._quote, after=inside)}")
        as_json = self._narrowed(cases, ALL_TYPES - {"string", "array", "object"})
        for case in cases:
            if objects := self._narrowed([case], frozenset({"object"})):
                if _uses(case, _ABOUT_ALL_KEYS) or not all(map(_BARE_KEY.fullmatch, self._names(case))):
                    as_json += objects
                else:
                    bodies.append(f'"{{" {self._members(case, ",")} "}}"')
            if lists := self._narrowed([case], frozenset({"array"})):
                items = self._schemas.cases.of(rest for node in case if (rest := node.items[1]))
                if _uses(case, _ABOUT_ALL_ITEMS) or any(node.items[0] for node in case) or not self._possible(items):
                    as_json += lists
                else:
                    bodies.append(f'"[" ({self._value(items)} ("," {self._value(items)})*)? "]"')
        return bodies + ([self._json(as_json)] if as_json else [])


def _uses(case: Case, keywords: tuple[str, ...]) -> list[tuple[Node, str]]:
    return [(node, keyword) for node in case for keyword in keywords if node.keywords.get(keyword, {}) != {}]


def _pointer_of(cases: list[Case]) -> str:
    return next((node.pointer for case in cases for node in case), "#")

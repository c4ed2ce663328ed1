"""The parts of a JSON schema: where each one is, whether its keywords are well formed, and what `$ref` points to."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from phalanx_router.errors import quoted

# "number" is split in two, so that the kinds do not overlap.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NUMBERS = frozenset({"integer", "fraction"})
MAX_STEPS = 1_000_000

_TYPES = {kind: frozenset({kind}) for kind in KINDS - {"fraction"}} | {"number": NUMBERS}
_UNSUPPORTED = ("contains", "unevaluatedItems", "$dynamicRef", "$recursiveRef")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLES = ("items", "additionalItems", "additionalProperties", "propertyNames", "not", "if", "then", "else")


class SchemaError(Exception):
    def __init__(self, pointer: str, problem: str) -> None:
        super().__init__(f"{pointer}: {problem}")
        self.pointer, self.problem = pointer, problem


class SchemaBudget:
    """Combining schemas can take exponential time, so all the work on one request's schemas is counted."""

    def __init__(self) -> None:
        self._steps_left = MAX_STEPS

    def spend(self, steps: int, pointer: str) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise SchemaError(pointer, "the request's schemas are too large, or combine in too many ways")


def _is_number(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and value.bit_length() < 1024)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_SHAPES: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("$ref pattern format", "a string", lambda value: isinstance(value, str)),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: _is_number(value) or isinstance(value, bool)),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minProperties maxProperties",
        "a whole number",
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    ("enum allOf anyOf oneOf prefixItems", "a list", lambda value: isinstance(value, list)),
    ("required", "a list of names", lambda value: _is_names(value) or isinstance(value, bool)),
    ("type", "a name or a list of names", lambda value: isinstance(value, str) or _is_names(value)),
    ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
    (
        "properties patternProperties dependencies dependentRequired dependentSchemas",
        "an object",
        lambda value: isinstance(value, Mapping),
    ),
]
_SHAPE_OF = {keyword: (words, check) for keywords, words, check in _SHAPES for keyword in keywords.split()}


class Node:
    """A schema at one place. A place has one node, so nodes compare by identity."""

    def __init__(self, schema: Any, pointer: str = "#", parent: "Node | None" = None) -> None:
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        if not isinstance(schema, Mapping):
            raise SchemaError(pointer, "a schema must be an object, true or false")
        self.pointer = pointer
        # Go's and Java's encoders write null for a keyword that is not set.
        self.keywords = {key: value for key, value in schema.items() if value is not None or key == "const"}
        self._children: dict[tuple[str | int, ...], Node] = {}
        self._root: Node = parent._root if parent else self
        self._resource: Node = parent._resource if parent else self  # what "#" means here
        self._uri: str = parent._uri if parent else ""
        if isinstance(name := self.keywords.get("$id"), str) and not name.startswith("#"):
            self._resource, self._uri = self, self._absolute(name.removesuffix("#"))
        for keyword, value in self.keywords.items():
            if keyword in _SHAPE_OF and not _SHAPE_OF[keyword][1](value):
                raise self.error(keyword, f"it must be {_SHAPE_OF[keyword][0]}")

    def error(self, keyword: str, problem: str) -> SchemaError:
        return SchemaError(f"{self.pointer}/{keyword}", problem)

    def check_supported(self) -> None:
        for keyword in _UNSUPPORTED:
            if keyword in self.keywords:
                raise self.error(keyword, "this keyword is not supported")

    def child(self, *path: str | int) -> "Node":
        if path not in self._children:
            value: Any = self.keywords
            for step in path:
                value = value[step]
            suffix = "".join(map(pointer_step, path))
            self._children[path] = value if isinstance(value, Node) else Node(value, self.pointer + suffix, self)
        return self._children[path]

    def children(self, keyword: str) -> list["Node"]:
        """Those in a list or an object."""
        held = self.keywords.get(keyword, ())
        return [self.child(keyword, key) for key in (held if isinstance(held, Mapping) else range(len(held)))]

    def derive(self, keywords: Mapping[str, Any]) -> "Node":
        """A schema that stands for some of this one's meaning. It may hold nodes in place of schemas."""
        return Node(keywords, self.pointer, self)

    @cached_property
    def kinds(self) -> frozenset[str]:
        if "type" not in self.keywords:
            return KINDS
        names = [given] if isinstance(given := self.keywords["type"], str) else given
        for name in names:
            if name not in _TYPES:
                raise self.error("type", f"there is no type {quoted(name)}")
        return frozenset().union(*(_TYPES[name] for name in names))

    @cached_property
    def constants(self) -> dict[str, Any] | None:
        """The only values allowed, if they are listed, by their JSON."""
        lists = [[self.keywords["const"]]] if "const" in self.keywords else []
        lists += [self.keywords["enum"]] if "enum" in self.keywords else []
        try:
            found = [{to_json(value): value for value in values} for values in lists]
        except ValueError:
            raise SchemaError(self.pointer, "a constant is not valid JSON") from None
        return {text: value for text, value in found[0].items() if text in found[-1]} if found else None

    @cached_property
    def required(self) -> list[str]:
        """Draft 3 has `required: true` in the property itself, and hand-written schemas still do."""
        listed = self.keywords.get("required")
        properties = self.keywords.get("properties", {}).items()
        marked = [name for name, each in properties if isinstance(each, Mapping) and each.get("required") is True]
        return [*(listed if isinstance(listed, list) else ()), *marked]

    @cached_property
    def items(self) -> tuple[list["Node"], "Node | None"]:
        """The schemas of an array's first items, and of the rest. Draft 7 has other names for them."""
        is_old = isinstance(self.keywords.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old else ("prefixItems", "items")
        return self.children(first), self.child(rest) if rest in self.keywords else None

    @cached_property
    def target(self) -> "Node":
        """What `$ref` points to."""
        address, _, fragment = self.keywords["$ref"].partition("#")
        fragment = unquote(fragment)
        uri = self._absolute(address) if address else self._uri
        if fragment and not fragment.startswith("/"):
            found = self._root._named.get(f"{uri}#{fragment}")
        else:
            found = self._root._named.get(uri) if address else self._resource
            found = found and found._at(
                [step.replace("~1", "/").replace("~0", "~") for step in fragment.split("/")[1:]]
            )
        if found is None:
            raise self.error("$ref", f"{quoted(self.keywords['$ref'])} is not in the schema, and nothing is fetched")
        return found

    def _at(self, steps: list[str]) -> "Node | None":
        node = self
        value: Any = self.keywords
        path: list[str | int] = []
        for step in steps:
            key = int(step) if isinstance(value, list) and step.isdecimal() and len(step) < 10 else step
            try:
                value = value[key]
            except (LookupError, TypeError):
                return None
            path.append(key)
            if (path[0] in _SINGLES and isinstance(value, Mapping)) or (path[0] in _MAPS + _LISTS and len(path) == 2):
                node, path = node.child(*path), []
        return node.child(*path) if path else node

    @cached_property
    def _named(self) -> dict[str, "Node"]:
        named = {}
        for node in self._descendants():
            if node._resource is node:
                named[node._uri] = node
            for anchor in (node.keywords.get("$anchor"), node.keywords.get("$id")):
                if isinstance(anchor, str):
                    named[f"{node._uri}#{anchor.removeprefix('#')}"] = node
        return named

    def _descendants(self) -> Iterator["Node"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            for keyword, value in node.keywords.items():
                if keyword in _SINGLES and isinstance(value, Mapping):
                    waiting.append(node.child(keyword))
                elif keyword in _MAPS + _LISTS + _SINGLES and isinstance(value, Mapping | list):
                    waiting += node.children(keyword)

    def _absolute(self, address: str) -> str:
        try:
            return urljoin(self._uri, address)
        except ValueError:
            raise SchemaError(self.pointer, f"{quoted(address)} is not a URI") from None


def pointer_step(key: str | int) -> str:
    """As much of it as an error repeats."""
    return "/" + str(key)[:200].replace("~", "~0").replace("/", "~1")


def to_json(value: Any) -> str:
    """One spelling for each value: 1.0 is 1."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False, allow_nan=False).replace("\x7f", "\\u007f")


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    kinds = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
    return kinds.get(type(value), "object")

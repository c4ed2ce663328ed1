"""What a JSON schema says about the type of a value, for formats that write strings without quotes."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from phalanx_router.chat.formats import JSON_TYPES

Schema = Mapping[str, Any]
ALL_TYPES = frozenset(JSON_TYPES.values())

_MAX_STEPS = 256  # references can go round in circles
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment"}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value has to fit one, with references, unions and lists of types spelled out."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        if (each := waiting.pop()) is False:
            continue
        each = {key: each[key] for key in each if key not in _ANNOTATIONS} if isinstance(each, Mapping) else {}
        if (branches := _branches(each, root)) is None:
            found.append(each)
        else:
            waiting += branches[::-1]
    return [schema if isinstance(schema, Mapping) else {}]


def _branches(schema: Schema, root: Schema) -> list[Any] | None:
    def without(keyword: str) -> Schema:
        return {key: value for key, value in schema.items() if key != keyword}

    if isinstance(types := schema.get("type"), list):
        return [{**schema, "type": each} for each in types]
    if schema.get("nullable") is True:
        return [without("nullable"), {"type": "null"}]
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        given = [_resolve(schema[keyword], root)] if keyword == "$ref" and keyword in schema else schema.get(keyword)
        if not isinstance(given, list) or (keyword == "allOf" and len(given) != 1):
            continue
        rest = without(keyword)
        if all(
            isinstance(each, Mapping) and all(each.get(key, rest[key]) == rest[key] for key in rest) for each in given
        ):
            return [{**rest, **each} for each in given]
    return None


def _resolve(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _constants(schema: Schema) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(schemas: list[Schema]) -> frozenset[str]:
    """All types if the schemas do not say."""
    types: set[str] = set()
    for schema in schemas:
        if isinstance(named := schema.get("type"), str) and named in ALL_TYPES:
            types.add(named)
        elif (listed := _constants(schema)) is not None:
            types.update(JSON_TYPES.get(type(value), "object") for value in listed)
        else:
            return ALL_TYPES
    return frozenset(types) or ALL_TYPES


def member(schemas: list[Schema], key: str | None, root: Schema) -> list[Schema]:
    """The alternatives for an object's property, or with no key for a list's items."""
    found = []
    for schema in schemas:
        properties = schema.get("properties")
        named = properties.get(key) if isinstance(properties, Mapping) else None
        if isinstance(inner := named or schema.get("items" if key is None else "additionalProperties"), Mapping):
            found += alternatives(inner, root)
    return found[:_MAX_STEPS]

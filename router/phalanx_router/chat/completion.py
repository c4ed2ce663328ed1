"""Fills in what OpenAI leaves optional and many chat templates take for granted, for one that has failed without."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pydantic_core

_Json = dict[str, Any]


def completed(variables: _Json) -> _Json:
    """Every tool gets a description and typed parameters, and every call an object for its arguments."""
    tools = [{**tool, "function": _completed_function(tool["function"])} for tool in variables["tools"] or ()]
    return {**variables, "messages": list(map(_with_object_arguments, variables["messages"])), "tools": tools}


def _completed_function(function: _Json) -> _Json:
    return {"description": "", **function, "parameters": _completed_schema(function.get("parameters"), "object")}


def _completed_schema(schema: Any, default_type: str = "string") -> _Json:
    """The schema may be wrong in any way."""
    given = schema if isinstance(schema, Mapping) else {}
    full = {"description": "", **given, "type": _first_type(given) or ("object" if "$ref" in given else default_type)}
    if full["type"] == "object":
        properties = given.get("properties")
        named = properties.items() if isinstance(properties, Mapping) else ()
        full["properties"] = {key: _completed_schema(each) for key, each in named}
        full["required"] = given["required"] if isinstance(given.get("required"), list) else []
    if full["type"] == "array":
        full["items"] = _completed_schema(given.get("items"))
    return full


def _first_type(schema: Mapping[str, Any]) -> str | None:
    types, branches = schema.get("type"), schema.get("anyOf")
    if not types and isinstance(branches, list):
        types = [each.get("type") for each in branches if isinstance(each, Mapping)]
    if isinstance(types, list):
        return next((each for each in types if isinstance(each, str) and each != "null"), None)
    return types if isinstance(types, str) else None


def _with_object_arguments(message: _Json) -> _Json:
    def fixed(function: _Json) -> _Json:
        arguments = function["arguments"]
        with suppress(ValueError):
            if not isinstance(arguments, str) or isinstance(pydantic_core.from_json(arguments), dict):
                return function
        return {**function, "arguments": {"malformed_arguments": arguments}}

    calls = [{**call, "function": fixed(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message

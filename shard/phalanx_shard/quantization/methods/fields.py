"""Typed access to a `quantization_config`, with errors that name the field."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from phalanx.internal.errors import FatalError

Value = TypeVar("Value")
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class ConfigFields:
    """A null counts as absent."""

    values: Mapping[str, Any]
    where: str  # the file, and the path to these fields in it

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the field is required."""
        value = default if self.values.get(key) is None else self.values[key]
        if not isinstance(value, kind):
            self.reject(key, f"must be {_KINDS[kind]}")
        return value

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if (value := value.lower() if isinstance(value, str) else value) not in allowed:
            self.reject(key, f"is not supported; Phalanx reads {', '.join(map(str, allowed))}", value)
        return allowed[allowed.index(value)]

    def forbid(self, key: str, what: str) -> None:
        if self.values.get(key):
            raise FatalError(f"{self.where}{key} asks for {what}, which Phalanx does not support")

    def part(self, key: str) -> "ConfigFields":
        return ConfigFields(self.get(key, dict, {}), f"{self.where}{key}.")

    def parts(self) -> dict[str, "ConfigFields"]:
        return {key: self.part(key) for key in self.values}

    def over(self, defaults: "ConfigFields") -> "ConfigFields":
        return replace(self, values={**defaults.values, **self.values})

    def strings(self, key: str) -> list[str]:
        values: list[Any] = self.get(key, list, [])
        if not all(isinstance(each, str) for each in values):
            self.reject(key, "must be a list of strings")
        return values

    def substrings(self, *keys: str) -> list[re.Pattern[str]]:
        """Patterns for lists of whole or partial layer names."""
        names = (re.escape(name).replace(r"\*", ".*") for key in keys for name in self.strings(key))
        return [re.compile(rf"(.*\.)?{name}(\.|$)") for name in names]

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise FatalError(f"{self.where.rstrip('.: ')}: {text!r} is not a regular expression: {error}") from error

    def group_size(self, default: int | None = None) -> int:
        """0 for a whole row, which files spell -1."""
        if (size := self.get("group_size", int, default)) < 1 and size != -1:
            self.reject("group_size", "must be positive, or -1")
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int]:
        """Its outputs and its inputs."""
        sizes = self.values.get(key)
        if isinstance(sizes, str) and re.fullmatch("[0-9]+x[0-9]+", sizes):
            sizes = [int(size) for size in sizes.split("x")]
        if not isinstance(sizes, list) or len(sizes) != 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
            self.reject(key, "must be two positive integers")
        return sizes[0], sizes[1]

    def reject(self, key: str, reason: str, default: Any = None) -> NoReturn:
        value = default if self.values.get(key) is None else self.values[key]
        raise FatalError(f"{self.where}{key} {'is missing, and' if value is None else json.dumps(value)} {reason}")

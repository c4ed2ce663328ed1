"""Flags of other servers. Each becomes settings, or is named in a warning, or is refused if going on without it would
change answers or leave the server open."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

# From the flag's value and all that was given, by name, to settings as a user would type them. None sets nothing.
Translation = Callable[[Any, Mapping[str, Any]], Mapping[str, Any]]
Arity = Literal["switch", "value", "optional", "values"]


class NoEffectError(Exception):
    """The reason why the flag does nothing here."""


class UnsupportedError(Exception):
    """The reason why the server cannot start with the flag."""


@dataclass(frozen=True)
class ForeignFlag:
    translate: Translation
    takes: Arity = "value"
    short: str = ""


def renamed(setting: str, spell: Callable[[Any], Any] = str, takes: Arity = "value", short: str = "") -> ForeignFlag:
    return ForeignFlag(lambda value, _: {setting: spell(value)}, takes, short)


def switch(setting: str, on: str | None, off: str | None) -> ForeignFlag:
    return renamed(setting, lambda is_on: on if is_on else off, "switch")


def no_effect(reason: str, takes: Arity = "value", short: str = "") -> ForeignFlag:
    def translate(*_: object) -> Mapping[str, Any]:
        raise NoEffectError(reason)

    return ForeignFlag(translate, takes, short)


def refused(reason: str, takes: Arity = "value", short: str = "", unless: str = "") -> ForeignFlag:
    """`unless` lists the values that ask for what happens here anyway."""

    def translate(value: Any, _: object) -> Mapping[str, Any]:
        if value and value not in unless.split():
            raise UnsupportedError(reason)
        return {}

    return ForeignFlag(translate, takes, short)

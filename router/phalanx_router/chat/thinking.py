"""Tells a chat template whether and how hard the model is to think, in the template's own words."""

import re
from typing import Any

from phalanx_router.chat.probing import USER, Prober
from phalanx_router.chat.types import REASONING_EFFORTS, ReasoningEffort

_SWITCHES = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
]
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort")
_USUAL_EFFORTS = ("low", "medium", "high")
_NO_EFFORT = ("none", "no_think")


class ThinkingControls:
    def __init__(self, prober: Prober) -> None:
        template = prober.template

        def prompt(name: str, value: Any) -> str:
            return prober.render(USER, tools=(), **{name: value})

        def is_quoted(word: str) -> bool:
            return bool(re.search(f"['\"]{word}['\"]", template.source))

        self._switches: dict[str, tuple[Any, Any]] = {}
        for name, *values in _SWITCHES:
            # The other names may be a template's own variables, or take other words.
            if name in template.argument_names and (
                name == "enable_thinking" or len({prompt(name, value) for value in values} - {""}) == 2
            ):
                self._switches[name] = (values[0], values[1])
        self._efforts: dict[str, list[ReasoningEffort]] = {}
        self._no_effort: dict[str, str] = {}
        for name in template.argument_names.intersection(_EFFORT_NAMES):
            levels = (each for each in REASONING_EFFORTS[1:] if each in _USUAL_EFFORTS or is_quoted(each))
            self._efforts[name] = [each for each in levels if prompt(name, each)]
            if word := next((each for each in _NO_EFFORT if is_quoted(each) and prompt(name, each)), None):
                self._no_effort[name] = word

    def variables(self, is_on: bool | None, effort: ReasoningEffort | None = None) -> dict[str, Any]:
        """An effort that the template lacks becomes the nearest that it has, the higher of two."""
        if is_on is None:
            return {}
        variables = {name: values[not is_on] for name, values in self._switches.items()}
        for name, levels in self._efforts.items():
            if not is_on and name in self._no_effort:
                variables[name] = self._no_effort[name]
            elif levels and (effort or (not self._switches and (not is_on or name in self._no_effort))):
                wanted = REASONING_EFFORTS.index((effort or "medium") if is_on else "none")
                variables[name] = min(levels[::-1], key=lambda level: abs(REASONING_EFFORTS.index(level) - wanted))
        return variables

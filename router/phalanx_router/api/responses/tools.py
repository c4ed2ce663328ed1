"""A request's tools as the plain functions that chat templates know, and the way back from a function's name."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from phalanx_router.api.responses import custom_tools
from phalanx_router.api.responses.tool_fields import (
    AllowedToolsChoice,
    ChosenTool,
    ChosenTools,
    CustomToolParam,
    FunctionToolParam,
    HostedToolParam,
    NamespaceToolParam,
    ToolParam,
)
from phalanx_router.chat.types import MAX_TOOLS, Chat, FunctionTool
from phalanx_router.errors import InvalidRequestError, quoted


def function_name(namespace: str | None, name: str) -> str:
    """Not joined with a dot, which has a meaning in several models' formats."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True)
class CalledTool:
    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    def __init__(self, tools: Iterable[ToolParam]) -> None:
        self.functions: list[FunctionTool] = []
        self.ignored_types: list[str] = []
        self._of_function: dict[str, CalledTool] = {}
        for tool in tools:
            if isinstance(tool, HostedToolParam):
                self.ignored_types.append(tool.type)
            elif isinstance(tool, NamespaceToolParam):
                for index, member in enumerate(tool.tools):
                    self._add(member, tool.name, "" if index else tool.description)
            else:
                self._add(tool)

    def called(self, function: str) -> CalledTool:
        return self._of_function.get(function) or CalledTool(function)

    def offered(self, chat: Chat, choice: Literal["auto", "none", "required"] | ChosenTools) -> Chat:
        """The chat with these tools, and the choice between them."""
        chat = replace(chat, tools=self.functions)
        if isinstance(choice, str):
            return replace(chat, tool_choice=choice)
        if isinstance(choice, AllowedToolsChoice):
            names = list(dict.fromkeys(name for tool in choice.tools for name in self._functions_of(tool)))
            return replace(chat, tool_choice=choice.mode, allowed_tools=names)
        if not (names := self._functions_of(choice)):
            raise InvalidRequestError("tool_choice", f"asks for {quoted(choice.type)}, which this server cannot run")
        return replace(chat, tool_choice="required", allowed_tools=names, parallel_tool_calls=False)

    def _add(self, tool: FunctionToolParam | CustomToolParam, namespace: str | None = None, about: str = "") -> None:
        """A namespace's description, `about`, is told once, with its first tool."""
        if len(self.functions) == MAX_TOOLS:
            raise InvalidRequestError("tools", f"has more than {MAX_TOOLS} tools, counting those in namespaces")
        name = function_name(namespace, tool.name)
        if isinstance(tool, CustomToolParam):
            function = custom_tools.as_function(name, tool)
        else:
            function = FunctionTool(name, tool.description, tool.parameters, tool.strict)
        if about:
            about = f"About the tools named {function_name(namespace, '*')}: {about}"
            function = replace(function, description="\n\n".join(filter(None, (function.description, about))))
        self.functions.append(function)
        self._of_function[name] = CalledTool(tool.name, namespace, isinstance(tool, CustomToolParam))

    def _functions_of(self, chosen: ChosenTool) -> list[str]:
        """Empty for a hosted tool. A name alone also finds a namespace's tool, unless one outside has that name."""
        tools = self._of_function.items()
        if chosen.type == "namespace":
            names = [name for name, tool in tools if tool.namespace == chosen.name]
        elif chosen.type not in ("function", "custom"):
            return []
        elif (exact := function_name(chosen.namespace, chosen.name)) in self._of_function:
            names = [exact]
        else:
            names = [name for name, tool in tools if tool.name == chosen.name and not chosen.namespace]
        if not names:
            raise InvalidRequestError("tool_choice", f"names '{quoted(chosen.name)}', which is not in `tools`")
        return names

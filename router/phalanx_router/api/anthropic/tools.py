"""Which of a request's tools the model is offered, once its messages have loaded, added and removed some."""

import json
from collections.abc import Iterable

from phalanx_router.api.anthropic.blocks import ClientTool, ServerTool
from phalanx_router.chat.types import FunctionTool
from phalanx_router.errors import InvalidRequestError, quoted


class OfferedTools:
    def __init__(self, declared: Iterable[ClientTool | ServerTool]) -> None:
        self.server_tools: list[ServerTool] = []
        self._known: dict[str, ClientTool] = {}
        for tool in declared:
            if isinstance(tool, ServerTool):
                self.server_tools.append(tool)
            elif self._known.setdefault(tool.name, tool) is not tool:
                raise InvalidRequestError("tools", f"has two tools called {quoted(tool.name)}")
        # Anthropic's own search is left out, and nothing else would ever load the deferred tools.
        loads_all = any(tool.type.startswith("tool_search_tool") for tool in self.server_tools)
        self._offered = {name: tool for name, tool in self._known.items() if loads_all or not tool.defer_loading}
        self._server_names = {tool.name for tool in self.server_tools}

    def define(self, tool: ClientTool | ServerTool) -> None:
        if isinstance(tool, ServerTool):
            self.server_tools.append(tool)
            self._server_names.add(tool.name)
        else:
            self._known[tool.name] = self._offered[tool.name] = tool

    def load(self, name: str) -> bool:
        """Whether the tool is offered now. A history may refer to one that has since been withdrawn."""
        if name in self._known:
            self._offered[name] = self._known[name]
        return name in self._known

    def remove(self, name: str) -> None:
        self._offered.pop(name, None)

    def require(self, name: str) -> None:
        if not self.load(name):
            is_server_tool = name in self._server_names
            problem = "is a server tool, which this server cannot run" if is_server_tool else "is not in `tools`"
            raise InvalidRequestError("tool_choice.name", problem)

    def functions(self) -> list[FunctionTool]:
        return [FunctionTool(name, _description(t), t.input_schema, t.strict) for name, t in self._offered.items()]


def _description(tool: ClientTool) -> str | None:
    if not tool.input_examples:
        return tool.description
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    return "\n".join(filter(None, [tool.description, *examples]))

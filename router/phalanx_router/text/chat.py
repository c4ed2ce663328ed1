"""Chat templates, rendered in a sandbox with the helpers that they were written for."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from phalanx.internal.errors import FatalError
from phalanx_router.errors import InvalidRequestError
from phalanx_router.requests import Chat
from phalanx_router.text.tool_prompt import tools_as_text


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], tools_source: str | None = None) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        fixed = {**helpers, **named_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        self._template = environment.from_string(source, globals=fixed)
        self._tools_template = environment.from_string(tools_source, globals=fixed) if tools_source else self._template
        names = meta.find_undeclared_variables(environment.parse(source))
        self._knows_tools = "tools" in names or tools_source is not None
        self._arguments = names - {*fixed, "messages"}
        self.uses_think_tags = "<think>" in source or "</think>" in source

    @staticmethod
    def find(
        directory: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str], prefer_config: bool
    ) -> "ChatTemplate | None":
        path, source = directory / "chat_template.jinja", config.get("chat_template")
        try:
            if path.exists() and not (source and prefer_config):
                source = path.read_text(encoding="utf-8-sig")
            named: dict[str, Any] = (
                {entry["name"]: entry["template"] for entry in source}
                if isinstance(source, list)
                else {"default": source}
            )
            return ChatTemplate(named["default"], named_tokens, named.get("tool_use")) if named.get("default") else None
        except (jinja2.TemplateSyntaxError, UnicodeDecodeError) as error:
            raise FatalError(f"the chat template in {directory} is broken: {error}") from error

    def variables(self, chat: Chat) -> dict[str, Any]:
        if not self._arguments.issuperset(chat.template_arguments):
            known = ", ".join(sorted(self._arguments)) or "none"
            raise InvalidRequestError("template_arguments", f"may only set what the model's template reads: {known}")
        if self._knows_tools:
            return {**chat.template_arguments, "messages": chat.messages, "tools": chat.tools or None}
        return {**chat.template_arguments, "messages": tools_as_text(chat)}

    def render(self, variables: Mapping[str, Any]) -> str:
        return (self._tools_template if variables.get("tools") else self._template).render(variables)

"""Chat templates, rendered in a sandbox with the helpers that they were written for."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from phalanx.internal.errors import FatalError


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
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self._template = environment.from_string(source, globals={**helpers, **named_tokens})

    @staticmethod
    def find(directory: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        path = directory / "chat_template.jinja"
        try:
            source = path.read_text(encoding="utf-8-sig") if path.exists() else config.get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
            return ChatTemplate(source, named_tokens) if source else None
        except (jinja2.TemplateSyntaxError, UnicodeDecodeError) as error:
            raise FatalError(f"the chat template in {directory} is broken: {error}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        return self._template.render({"tools": None, "documents": None, "add_generation_prompt": True, **variables})

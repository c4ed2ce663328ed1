"""Chat templates, rendered in a sandbox with the helpers that they were written for."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_router.engine.types import Chat
from phalanx_router.errors import InvalidRequestError
from phalanx_router.text.tool_prompt import tools_as_text

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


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


@contextmanager
def _explained(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(f"cannot read the chat template in {place}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FatalError(f"the chat template in {place} is not UTF-8: {error}") from error
    except (jinja2.TemplateSyntaxError, KeyError, TypeError) as error:
        raise FatalError(f"the chat template in {place} is broken: {error}") from error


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
    def read(path: Path, named_tokens: Mapping[str, str]) -> "ChatTemplate":
        with _explained(path):
            source = path.read_text(encoding="utf-8-sig")
            if re.match(r'\s*\{\s*"', source):
                raise FatalError(f"{path} is JSON, not a chat template; --tokenizer-config-path takes such a file")
            template = ChatTemplate(source, named_tokens)
        if "messages" not in source:
            raise FatalError(f"{path} is not a chat template: it never reads `messages`")
        return template

    @staticmethod
    def find(
        directory: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str], prefer_config: bool
    ) -> "ChatTemplate | None":
        of_processor = read_json(directory / "chat_template.json", optional=True)  # multimodal models may have one
        source = config.get("chat_template") or of_processor.get("chat_template")
        with _explained(directory):
            named: dict[str, Any] = {"default": source}
            if isinstance(source, list):
                named = {entry["name"]: entry["template"] for entry in source}
            if (directory / _FILES["default"]).exists() and not (source and prefer_config):
                paths = {name: directory / file for name, file in _FILES.items()}
                named |= {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items() if path.exists()}
            default = named.get("default")
            return ChatTemplate(default, named_tokens, named.get("tool_use")) if default else None

    def variables(self, chat: Chat) -> dict[str, Any]:
        if not self._arguments.issuperset(chat.template_arguments):
            known = ", ".join(sorted(self._arguments)) or "none"
            raise InvalidRequestError("template_arguments", f"may only set what the model's template reads: {known}")
        if self._knows_tools:
            return {**chat.template_arguments, "messages": chat.messages, "tools": chat.tools or None}
        return {**chat.template_arguments, "messages": tools_as_text(chat, self._has_system_role)}

    @cached_property
    def _has_system_role(self) -> bool:
        """Gemma 2's template refuses a system message, and some others drop it."""
        messages = [{"role": "system", "content": "1234567"}, {"role": "user", "content": "Hello"}]
        try:
            return "1234567" in self.render({"messages": messages})
        except Exception:  # a template is a program, and can fail in any way
            return False

    def render(self, variables: Mapping[str, Any]) -> str:
        return (self._tools_template if variables.get("tools") else self._template).render(variables)

"""Chat templates, rendered in a sandbox with the helpers that they were written for."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json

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
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **options)


def _as_list(value: Any) -> list[Any]:
    """Filters such as `map` give generators."""
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return list(value)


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
        # Kimi's templates append to lists. All that a template is given is a copy.
        environment = sandbox.SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        fixed = {**helpers, **named_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        self._template = environment.from_string(source, globals=fixed)
        self._tools_template = environment.from_string(tools_source, globals=fixed) if tools_source else self._template
        self.source = source + (tools_source or "")
        names = (meta.find_undeclared_variables(environment.parse(each)) for each in (source, tools_source or ""))
        self.reserved_names = frozenset({*fixed, *environment.globals, "messages"})
        self.argument_names = frozenset[str]().union(*names) - self.reserved_names  # what a request may set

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

    def render(self, variables: Mapping[str, Any]) -> str:
        return (self._tools_template if variables.get("tools") else self._template).render(variables)

    def try_out(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """For probing. The result is empty if the template refuses."""
        try:
            return self.render(deepcopy({"messages": messages, **variables}))
        except Exception:  # a template is a program, and can fail in any way
            return ""

"""Reads an output format from the `response_template` that some tokenizer configs have, as transformers defines it.

Its markers are regexes. Each becomes a pattern by way of the plainest text that it matches.
"""

import re
from collections.abc import Mapping
from re import _parser  # type: ignore[attr-defined]  # the only parser of Python's regexes
from typing import Any, NamedTuple

from phalanx_router.chat.formats import CallFormat, LiteralArguments, Markers, TagArguments
from phalanx_router.chat.patterns import KEY, NAME, TAG

_VALUE = "\0"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}


class DeclaredFormat(NamedTuple):
    reasoning: Markers | None = None
    calls: CallFormat | None = None
    text_open: str = ""


def read_response_template(declared: Mapping[str, Any], end_tokens: list[str]) -> DeclaredFormat:
    """Raises ValueError if it cannot be followed."""
    try:
        fields = declared["fields"]
        thinking = next((fields[key] for key in ("reasoning_content", "reasoning", "thinking") if key in fields), None)
        reasoning = _markers(thinking, end_tokens) if thinking else None
        if reasoning and not reasoning.open.strip():  # the prompt opens it
            reasoning = Markers(reasoning.close.strip().replace("/", "", 1), reasoning.close)
        calls = _calls(fields["tool_calls"], end_tokens) if "tool_calls" in fields else None
        text_open = _markers(fields.get("content", {}), end_tokens).open
    except (KeyError, TypeError, AttributeError, IndexError, re.error) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    return DeclaredFormat(reasoning if reasoning and reasoning.close.strip() else None, calls, text_open)


def _markers(field: Mapping[str, Any], end_tokens: list[str]) -> Markers:
    def marker(key: str) -> str:
        if f"{key}_pattern" in field:
            return _example(field[f"{key}_pattern"])
        given = field.get(key, "")
        return str(given if isinstance(given, str) else given[0])  # a list has several spellings

    closing = marker("close")
    for token in end_tokens:
        closing = closing.partition(token)[0]
    return Markers(marker("open"), closing)


def _calls(field: Mapping[str, Any], end_tokens: list[str]) -> CallFormat:
    (head, tail), kind, options = _markers(field, end_tokens), field.get("content"), field.get("content_args", {})
    arguments: LiteralArguments | TagArguments
    tail, gap = tail.rstrip(), None
    if kind == "python-call-list":
        head, tail, gap, arguments = f"{head}[{NAME}", f"]{tail}", f", {NAME}", LiteralArguments("()")
    elif kind == "json":
        quotes = [opening for opening, _ in options.get("string_delims", ()) if opening not in "\"'"]
        arguments = LiteralArguments(quote=next(iter(quotes), ""))
        if NAME not in head:
            head, tail = f'{head}{{"name": "{NAME}", "arguments": ', "}" + tail
    elif kind == "xml-inline" and head.endswith(f"{NAME}("):
        head, tail, gap, arguments = head[:-1], tail.removeprefix(")"), f", {NAME}", LiteralArguments("()")
    elif kind == "xml-inline":
        opening, _, closing = _example(options["tag_pattern"]).partition(_VALUE)
        arguments = TagArguments(opening, closing)
        # transformers skips what stands between tags, so Qwen's does not mention </function>.
        inner = re.search(r"<([\w:]+)[ =][^<>]*>\s*$", head)
        if (
            inner
            and f"</{inner[1]}" not in tail
            and f"</{inner[1]}" not in closing
            and TAG.search(head[: inner.start()])
        ):
            tail = f"\n</{inner[1]}>\n{tail}"
    elif kind == "kv-lines":
        arguments = TagArguments(f"{KEY}{options.get('kv_sep', ':')} ", options.get("line_sep", "\n"))
    else:
        raise ValueError(f"tool calls have the content type {kind!r}")
    if NAME not in head or (isinstance(arguments, TagArguments) and KEY not in arguments.opening):
        raise ValueError("tool calls have no group for a name or a key")
    return CallFormat(head, gap or (tail + head if field.get("repeats") else None), tail, arguments)


def _example(regex: str) -> str:
    tree = _parser.parse(regex)
    holes = {number: _GROUPS.get(name) for name, number in tree.state.groupdict.items()}

    def extended(text: str, nodes: Any) -> str:
        """Look-aheads and wildcards add nothing, and what is optional is taken once."""
        for operation, argument in nodes:
            match str(operation):
                case "LITERAL":
                    text += chr(argument)
                case "SUBPATTERN":
                    text = text + hole if (hole := holes.get(argument[0])) else extended(text, argument[3])
                case "BRANCH":
                    text = extended(text, argument[1][0])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    text = extended(text, argument[2])
                case "IN" if str(argument) == "[(CATEGORY, CATEGORY_SPACE)]":
                    text += " " if text[-1:].isalpha() or text.endswith((":", ",")) else "\n"
        return text

    return extended("", tree)

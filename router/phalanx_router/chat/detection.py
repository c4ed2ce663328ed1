"""Settles a model's output format at start, and checks it by parsing back what the model's own template writes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from phalanx_router.chat.derivation import derive_format, derive_reasoning
from phalanx_router.chat.formats import OutputFormat
from phalanx_router.chat.known_formats import CALL_FORMATS, CALL_SIGNS, COMMON_CALLS, HARMONY, REASONING_FORMATS
from phalanx_router.chat.markers import FormatMarkers
from phalanx_router.chat.parser import AnswerParser, AnswerRules
from phalanx_router.chat.probing import KEYS, NAMES, THOUGHT, TOOLS, VALUES, Prober, calling
from phalanx_router.chat.response_template import DeclaredFormat, read_response_template
from phalanx_router.chat.samples import Samples
from phalanx_router.chat.thinking import ThinkingControls
from phalanx_router.chat.types import ChatMessage, answer_message
from phalanx_router.chat.value_types import parameter_types

_HERMES = CALL_FORMATS["hermes"]


class FormatChoice(NamedTuple):
    """Keys of CALL_FORMATS and REASONING_FORMATS. None leaves it to the model's files."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None  # or "none"


def detect_format(
    prober: Prober,
    thinking: ThinkingControls,
    end_tokens: list[str],
    response_template: Mapping[str, Any] | None,
    choice: FormatChoice,
) -> tuple[OutputFormat, list[str]]:
    """Also returns what the operator should be warned of."""
    source, warnings = prober.template.source, []
    samples = Samples(prober, thinking.variables(True), end_tokens)
    declared = DeclaredFormat()
    try:
        declared = read_response_template(response_template, end_tokens) if response_template else declared
    except ValueError as error:
        warnings.append(f"the tokenizer's response_template is not used, since it cannot be followed: {error}")

    if choice.reasoning_parser:
        reasoning = REASONING_FORMATS.get(choice.reasoning_parser)
    else:
        prompts = [samples.rendered(variables=thinking.variables(is_on)) for is_on in (True, False, None)]
        derived = derive_reasoning(samples, prompts)
        named = (each for each in REASONING_FORMATS.values() if each.open.strip() in source)
        closed = (each for each in REASONING_FORMATS.values() if each is not HARMONY.reasoning and each.close in source)
        reasoning = derived or next(named, None) or next(closed, None) or declared.reasoning
        if not reasoning and THOUGHT in samples.rendered(ChatMessage("assistant", "", THOUGHT)):
            warnings.append(
                "the model's format for reasoning is unknown, so it stays in the text; see --reasoning-parser"
            )

    signed = next((CALL_FORMATS[name] for sign, name in CALL_SIGNS.items() if sign in source), None)
    output = derive_format(samples, reasoning, declared.calls or signed or _HERMES)
    if declared.text_open and not output.text.open:
        output = replace(output, text=output.text._replace(open=declared.text_open))
    if reasoning == HARMONY.reasoning or choice.tool_call_parser == "openai":
        output = HARMONY
    if choice.tool_call_parser:
        output = replace(output, calls=CALL_FORMATS[choice.tool_call_parser])
    else:
        candidates = [replace(output, calls=each) for each in (output.calls, declared.calls, signed) if each]
        if prober.conventions.writes_calls:
            checked = next((each for each in candidates if _parses_back(each, samples)), None)
            is_known, output = checked is not None, checked or replace(output, calls=declared.calls or _HERMES)
        else:  # without tools in the template, the instructions that stand in for them describe the format
            is_known = bool(declared.calls or signed) or not prober.conventions.shows_tools
        if not is_known:
            warnings.append(
                "the model's format for tool calls is unknown, so they may come back as text; see --tool-call-parser"
            )
    others = (*output.other_calls, *filter(None, [declared.calls]), *COMMON_CALLS)
    return replace(output, other_calls=others, closes_every_turn=samples.closes_every_turn), warnings


def _parses_back(output: OutputFormat, samples: Samples) -> bool:
    arguments = [dict(zip(KEYS, VALUES, strict=True)), {KEYS[0]: "7"}][: 1 + samples.has_parallel_calls]
    markers = FormatMarkers(output, [], with_calls=True, exact=False)
    rules = AnswerRules(markers, tools=parameter_types(TOOLS, output))
    answer = answer_message(AnswerParser(rules).push(samples.written(calling(*arguments)), last=True))
    try:
        parsed = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    except ValueError:
        return False
    return parsed == list(zip(NAMES, arguments, strict=False))

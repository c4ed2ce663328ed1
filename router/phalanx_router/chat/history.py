"""Turns a conversation that is valid at OpenAI into the messages and tools that one chat template can take."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

import pydantic_core

from phalanx_router.chat.completion import completed
from phalanx_router.chat.formats import CallFormat, LiteralArguments, TagArguments, dumps
from phalanx_router.chat.types import ChatMessage, FunctionCall, FunctionTool

Entry = dict[str, Any]  # a message or a tool, as templates read it

THINKING_PART = "part"
_INSTRUCTIONS = "These functions are available, one per line:\n{tools}\n\nTo call one, write {example}"
_FILLERS = {"user": "Go on.", "assistant": "Done."}  # where a template insists on a turn that did not happen


@dataclass(frozen=True)
class Conventions:
    """What a template takes. The defaults leave a conversation as it is."""

    part_roles: frozenset[str] = frozenset()  # whose content it reads only as a list of parts
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    system_needs_user_last: bool = False  # it goes into the last message, and is lost unless that is the user's
    needs_user_first: bool = False
    needs_alternation: bool = False
    needs_answer_after_results: bool = False
    reasoning_key: str = "reasoning_content"
    needs_reasoning_key: bool = False
    shows_tools: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    writes_parallel_calls: bool = True
    beside_calls: Literal["all", "text", "nothing"] = "all"  # of reasoning and text, when a message has both
    no_content: Literal[""] | None = ""
    arguments_as_text: bool = False
    call_ids: Literal["any", "nine characters", "name and index"] = "any"


def message_entries(messages: Sequence[ChatMessage]) -> list[Entry]:
    """Each result is given the id and the name of its call."""
    entries: list[Entry] = []
    open_calls: dict[str, FunctionCall] = {}
    for position, message in enumerate(messages):
        entry: Entry = {"role": "system" if message.role == "developer" else message.role, "content": message.text}
        entry |= {key: value for key in ("name", "reasoning") if (value := getattr(message, key))}
        if message.tool_calls:
            calls = [(call.id or f"call_{position}_{index}", call) for index, call in enumerate(message.tool_calls)]
            entry["tool_calls"] = [{"id": id_, "type": "function", "function": _function(call)} for id_, call in calls]
            open_calls = dict(calls)
        if message.role == "tool":
            call_id = entry["tool_call_id"] = message.tool_call_id or next(iter(open_calls), f"call_{position}")
            if call := open_calls.pop(call_id, None):
                entry["name"] = call.name
        entries.append(entry)
    return entries


def _function(call: FunctionCall) -> Entry:
    with suppress(ValueError):
        if isinstance(arguments := pydantic_core.from_json(call.arguments or "{}", allow_inf_nan=False), dict):
            return {"name": call.name, "arguments": arguments}
    return {"name": call.name, "arguments": call.arguments}  # it was cut short, or written badly


def tool_entries(tools: Sequence[FunctionTool]) -> list[Entry]:
    functions = ({key: value for key, value in vars(tool).items() if value is not None} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def attempts(messages: list[Entry], tools: list[Entry], conventions: Conventions, calls: CallFormat) -> Iterator[Entry]:
    """Variables to try until the template takes some. The later ones change more of the prompt."""
    yield (adapted := adapt(messages, tools, conventions, calls))
    yield completed(adapted)
    # Mistral's templates refuse an answer that was empty, and Llama's want a user's message to put the tools in.
    said = [each for each in messages if each["role"] != "assistant" or each["content"] or "tool_calls" in each]
    yield completed(adapt(said or messages, tools, replace(conventions, needs_user_first=True), calls))


def adapt(messages: list[Entry], tools: list[Entry], conventions: Conventions, calls: CallFormat) -> Entry:
    """The template's `messages` and `tools`. What it has no place for is written into the text, calls as `calls`."""
    if tools and not conventions.shows_tools:
        messages, tools = _with_instructions(messages, tools, calls), []
    messages = _with_call_ids(messages, conventions.call_ids)
    if not conventions.writes_calls:
        messages = [_calls_as_text(message, calls) for message in messages]
    elif not conventions.writes_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if not conventions.writes_results:
        messages = _joined([_result_as_text(message) for message in messages], only="result")
    messages = _with_system_placed(messages, conventions.system)
    if conventions.system_needs_user_last:
        messages = _with_system_kept(messages)
    if conventions.needs_alternation:
        messages = _joined(messages)
    return {
        "messages": [_spelled(each, conventions) for each in _filled(messages, conventions)],
        "tools": tools or None,
    }


def _with_instructions(messages: list[Entry], tools: list[Entry], calls: CallFormat) -> list[Entry]:
    is_json = calls.arguments == LiteralArguments()
    example = calls.write([("NAME", "OBJECT" if is_json else {"KEY": "VALUE"})])
    example = example if isinstance(calls.arguments, TagArguments) else example.replace('"NAME"', "NAME")
    text = _INSTRUCTIONS.format(tools="\n".join(dumps(tool["function"]) for tool in tools), example=example.strip())
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_call_ids(messages: list[Entry], style: str) -> list[Entry]:
    if style == "any":
        return messages
    renamed, new_ids, count = [], {}, 0
    for message in map(dict, messages):
        if "tool_calls" in message:
            message["tool_calls"] = list(map(dict, message["tool_calls"]))
        for call in message.get("tool_calls", ()):
            by_name = f"functions.{call['function']['name']}:{count}"
            new_ids[call["id"]] = by_name if style == "name and index" else _nine_characters(call["id"])
            call["id"], count = new_ids[call["id"]], count + 1
        if old := message.get("tool_call_id"):
            message["tool_call_id"] = new_ids.get(old) or _nine_characters(old)
        renamed.append(message)
    return renamed


def _nine_characters(call_id: str) -> str:
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _calls_as_text(message: Entry, calls: CallFormat) -> Entry:
    if "tool_calls" not in message:
        return message
    written = calls.write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], written.strip()]))}


def _result_as_text(message: Entry) -> Entry:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>", "result": True}


def _one_call_a_turn(messages: list[Entry]) -> Iterator[Entry]:
    """Each call goes right before its result."""
    turns: list[list[Entry]] = []  # a message, and the results that follow it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    for message, *results in turns:
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield from (message, *results)
            continue
        positions = {result["tool_call_id"]: position for position, result in reversed([*enumerate(results)])}
        answers = [positions.pop(call["id"], None) for call in calls]
        for index, (call, position) in enumerate(zip(calls, answers, strict=True)):
            turn = message if index == 0 else {"role": "assistant", "content": ""}  # the text is said once
            yield {**turn, "tool_calls": [call]}
            if position is not None:
                yield results[position]
        yield from (results[position] for position in sorted({*range(len(results))} - {*answers}))


def _with_system_placed(messages: list[Entry], place: str) -> list[Entry]:
    if place == "anywhere" or not (texts := [each["content"] for each in messages if each["role"] == "system"]):
        return messages
    text, others = "\n\n".join(texts), [each for each in messages if each["role"] != "system"]
    if place == "first":
        return [{"role": "system", "content": text}, *others]
    return [*_joined([{"role": "user", "content": text}, *others[:1]]), *others[1:]]


def _with_system_kept(messages: list[Entry]) -> list[Entry]:
    """It stays in the last user message, where the template had it before the model answered."""
    roles = [message["role"] for message in messages]
    if roles[0] != "system" or roles[-1] == "user" or "user" not in roles:
        return messages
    last = max(index for index, role in enumerate(roles) if role == "user")
    return [*messages[1:last], *_with_system_placed([messages[0], messages[last]], "nowhere"), *messages[last + 1 :]]


def _joined(messages: list[Entry], only: str | None = None) -> list[Entry]:
    """Neighbours of one role become one message, or only those that have the key `only`."""
    joined = []
    for key, run in groupby(
        messages, lambda each: each["role"] != "tool" and (each.get(only) if only else each["role"])
    ):
        group = list(run)
        if not key or len(group) == 1:
            joined += group
            continue
        merged: Entry = {"role": group[0]["role"], "content": ""}
        for field in ("content", "reasoning"):
            if texts := [each[field] for each in group if each.get(field)]:
                merged[field] = ("\n" if only else "\n\n").join(texts)
        calls = [call for each in group for call in each.get("tool_calls", ())]
        joined.append({**merged, "tool_calls": calls} if calls else merged)
    return joined


def _filled(messages: list[Entry], conventions: Conventions) -> Iterator[Entry]:
    before = ""  # the last role but for the system's
    for message in messages:
        role = message["role"]
        if not before and role not in ("system", "user") and conventions.needs_user_first:
            yield {"role": "user", "content": _FILLERS["user"]}
        if (before, role) == ("tool", "user") and conventions.needs_answer_after_results:
            yield {"role": "assistant", "content": _FILLERS["assistant"]}
        if message.get("tool_calls") and message["content"] and conventions.beside_calls == "nothing":
            yield {key: value for key, value in message.items() if key != "tool_calls"}
            if conventions.needs_alternation:
                yield {"role": "user", "content": _FILLERS["user"]}
            message = {"role": role, "content": "", "tool_calls": message["tool_calls"]}
        yield message
        before = before if role == "system" else role
    if not before and conventions.needs_user_first:
        yield {"role": "user", "content": _FILLERS["user"]}


def _spelled(message: Entry, conventions: Conventions) -> Entry:
    entry = {key: value for key, value in message.items() if key not in ("reasoning", "result")}
    text, reasoning = message["content"], message.get("reasoning", "")
    if calls := message.get("tool_calls"):
        entry["tool_calls"] = [_spelled_call(call, conventions.arguments_as_text) for call in calls]
        if text and reasoning and conventions.beside_calls == "text":
            entry["content"], reasoning = "", f"{reasoning}\n\n{text}"
        entry["content"] = entry["content"] or conventions.no_content
    as_part = bool(reasoning) and conventions.reasoning_key == THINKING_PART
    if as_part or message["role"] in conventions.part_roles:
        entry["content"] = [{"type": "text", "text": text}] if text or not calls else []
    if as_part:
        entry["content"].insert(0, {"type": "thinking", "thinking": reasoning})
    elif reasoning or (conventions.needs_reasoning_key and message["role"] == "assistant"):
        entry[conventions.reasoning_key] = reasoning
    return entry


def _spelled_call(call: Entry, as_text: bool) -> Entry:
    arguments = call["function"]["arguments"]
    if as_text and not isinstance(arguments, str):
        arguments = dumps(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}

"""A Hermes-style tool prompt, for models whose chat template has no place for tools."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from phalanx_router.engine.types import Chat

_INSTRUCTIONS = """These functions are available, one per line:
{tools}

To call one, write <tool_call>{{"name": NAME, "arguments": OBJECT}}</tool_call>"""


def tools_as_text(chat: Chat, has_system_role: bool) -> list[Mapping[str, Any]]:
    messages: list[Mapping[str, Any]] = []
    for are_results, run in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if are_results:  # in one turn, since many templates insist that roles alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += map(_as_text, run)
    if not chat.tools:
        return messages
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in chat.tools))
    if messages[0]["role"] == "system":
        instructions = f"{messages.pop(0)['content']}\n\n{instructions}"
    if not has_system_role and messages and messages[0]["role"] == "user":
        return [{**messages[0], "content": f"{instructions}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if calls := message.get("tool_calls"):
        lines = [message["content"], *(f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)]
        return {"role": message["role"], "content": "\n".join(filter(None, lines))}
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

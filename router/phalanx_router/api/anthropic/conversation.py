"""Translates a request to the Messages API into a chat."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from phalanx_router.api.anthropic import blocks, signatures
from phalanx_router.api.anthropic.bodies import CountTokensBody, MessageParam, NamedToolUse
from phalanx_router.api.anthropic.tools import OfferedTools
from phalanx_router.api.common.image_fields import content_of
from phalanx_router.chat.types import Chat, ChatMessage, FunctionCall, ImagePart
from phalanx_router.errors import InvalidRequestError

FIELD_NAMES = {
    "allowed_tools": "tool_choice.name",
    "continue_final_message": "messages",
    "enable_thinking": "thinking",
    "max_reasoning_tokens": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
}
_TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_BLOCKS_OF_ROLE = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
# Claude Code's first system block. It is no instruction, and it varies, so no two prompts would share a prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(body: CountTokensBody) -> tuple[Chat, list[str]]:
    """The chat, and the types of the server tools that it leaves out."""
    tools, choice, thinking = OfferedTools(body.tools), body.tool_choice, body.thinking
    messages = [*_system_prompt(body.system), *_turns(body.messages, tools)]
    is_prefill = body.messages[-1].role == "assistant"
    if is_prefill and messages[-1].tool_calls:
        raise InvalidRequestError("messages", "ends with `tool_use` blocks, which need a `tool_result` each")
    if is_prefill and not messages[-1].text:  # there is nothing to continue
        if messages[-1].reasoning:
            raise InvalidRequestError("messages", "ends with a `thinking` block, which cannot be continued")
        messages, is_prefill = messages[:-1], False
    if isinstance(choice, NamedToolUse):
        tools.require(choice.name)
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    efforts = [config.effort for config in configs if config.effort]
    is_disabled = thinking is not None and thinking.type in ("disabled", "between_tools")
    chat = Chat(
        messages,
        tools.functions(),
        tool_choice=_TOOL_CHOICES[choice.type],
        allowed_tools=[choice.name] if isinstance(choice, NamedToolUse) else None,
        parallel_tool_calls=choice.type != "tool" and not choice.disable_parallel_tool_use,
        reasoning_effort="none" if is_disabled else efforts[-1] if efforts else None,
        enable_thinking=None if thinking is None else not is_disabled,
        max_reasoning_tokens=None if thinking is None else thinking.budget_tokens,
        continue_final_message=is_prefill,
    )
    return chat, [*(tool.type for tool in tools.server_tools), *(["mcp_servers"] if body.mcp_servers else [])]


def _system_prompt(system: str | Sequence[blocks.TextBlock]) -> list[ChatMessage]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    content = _content(text for text in texts if not (text.startswith(_BILLING_HEADER) and "\n" not in text))
    return [ChatMessage("system", content)] if content else []


def _turns(messages: Sequence[MessageParam], tools: OfferedTools) -> Iterator[ChatMessage]:
    """Messages in a row that have one role are one turn."""
    last_user = max((index for index, each in enumerate(messages) if each.role == "user"), default=0)
    shown = [(index, each) for index, each in enumerate(messages) if each.clear_at == "never" or index > last_user]
    for role, run in groupby(shown, lambda numbered: numbered[1].role):
        content = [block for index, message in run for block in _checked_blocks(index, message)]
        if role == "system":
            yield from _system_turn(content, tools)
        elif role == "user":
            yield from _user_turn(content, tools)
        else:
            yield _assistant_turn(content)


def _checked_blocks(index: int, message: MessageParam) -> Iterator[blocks.ContentBlock]:
    for place, block in enumerate(message.blocks):
        if block.type not in _BLOCKS_OF_ROLE[message.role]:
            problem = f"is a {block.type} block, which the role {message.role} cannot have"
            raise InvalidRequestError(f"messages.{index}.content.{place}", problem)
        yield block


def _system_turn(content: Sequence[blocks.ContentBlock], tools: OfferedTools) -> Iterator[ChatMessage]:
    for block in content:
        if isinstance(block, blocks.ToolRemovalBlock):
            tools.remove(block.tool.name)
        elif isinstance(block, blocks.ToolAdditionBlock):
            if isinstance(block.tool, blocks.ToolByValue):
                tools.define(block.tool.definition)
            else:
                tools.load(block.tool.name)
    if text := _content(_texts(content)):
        yield ChatMessage("system", text)


def _user_turn(content: Sequence[blocks.ContentBlock], tools: OfferedTools) -> Iterator[ChatMessage]:
    """Results come first, since templates want them right after their calls."""
    results = [_result(block, tools) for block in content if isinstance(block, blocks.ToolResultBlock)]
    yield from results
    if (parts := _content(_parts(content))) or not results:
        yield ChatMessage("user", parts)


def _result(result: blocks.ToolResultBlock, tools: OfferedTools) -> ChatMessage:
    parts: list[str | ImagePart] = [result.content] if isinstance(result.content, str) else []
    for block in () if isinstance(result.content, str) else result.content:
        if isinstance(block, blocks.ToolReferenceBlock):
            parts.append(f"The tool {block.tool_name} is {'now' if tools.load(block.tool_name) else 'not'} available.")
        else:
            parts += _parts([block])
    # Chat templates have no place for the flag.
    is_error = result.is_error or result.status == "failed"
    message = ChatMessage("tool", parts, tool_call_id=result.tool_use_id)
    if message.images:
        return replace(message, content=["Error:", *parts]) if is_error else message
    return replace(message, content=f"Error: {message.text}" if is_error else message.text)


def _assistant_turn(content: Sequence[blocks.ContentBlock]) -> ChatMessage:
    """Its texts are pieces of one answer, so nothing is put between them."""
    thoughts = [block for block in content if isinstance(block, blocks.ThinkingBlock)]
    calls = [block for block in content if isinstance(block, blocks.ToolUseBlock)]
    return ChatMessage(
        "assistant",
        "".join(_texts(content)),
        "".join(block.thinking or signatures.hidden_reasoning(block.signature) for block in thoughts),
        [FunctionCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)) for block in calls],
    )


def _texts(content: Iterable[blocks.ContentBlock]) -> Iterator[str]:
    for block in content:
        if isinstance(block, blocks.TextBlock):
            yield block.text
        elif isinstance(block, blocks.DocumentBlock):
            yield "\n".join(filter(None, [block.title, block.context, block.source.data]))


def _parts(content: Iterable[blocks.ContentBlock]) -> Iterator[str | ImagePart]:
    for block in content:
        yield from [ImagePart(block.source.url)] if isinstance(block, blocks.ImageBlock) else _texts([block])


def _content(parts: Iterable[str | ImagePart]) -> str | list[str | ImagePart]:
    return content_of(list(filter(None, parts)))

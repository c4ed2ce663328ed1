"""Checks a chat before it is rendered."""

import difflib
from collections import Counter

from phalanx_router.chat.template import ChatTemplate
from phalanx_router.chat.types import MAX_MESSAGES, MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS, Chat, FunctionTool
from phalanx_router.errors import InvalidRequestError, quoted

MAX_TEMPLATE_ARGUMENTS = 64


def check_messages(chat: Chat) -> None:
    if not 0 < len(chat.messages) <= MAX_MESSAGES:
        raise InvalidRequestError("messages", f"must have 1 to {MAX_MESSAGES} entries")
    if not all(message.role for message in chat.messages):
        raise InvalidRequestError("messages", "must each have a role")
    if chat.continue_final_message and chat.messages[-1].tool_calls:
        raise InvalidRequestError("continue_final_message", "cannot continue a message that has tool calls")
    if chat.max_reasoning_tokens is not None and chat.max_reasoning_tokens < 0:
        raise InvalidRequestError("max_reasoning_tokens", f"must be at least 0, not {chat.max_reasoning_tokens}")


def callable_tools(chat: Chat) -> list[FunctionTool]:
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequestError("tools", f"must have at most {MAX_TOOLS} entries")
    names = Counter(tool.name for tool in chat.tools)
    for name, count in names.items():
        if not 0 < len(name) <= MAX_TOOL_NAME_CHARACTERS:
            raise InvalidRequestError("tools", f"must each have a name of 1 to {MAX_TOOL_NAME_CHARACTERS} characters")
        if count > 1:
            raise InvalidRequestError("tools", f"has two functions with one name: {quoted(name)}")
    allowed = set(names if chat.allowed_tools is None else chat.allowed_tools)
    if unknown := allowed - names.keys():
        raise InvalidRequestError("allowed_tools", f"names a function that is not in `tools`: {quoted(min(unknown))}")
    if chat.tool_choice == "required" and not allowed:
        raise InvalidRequestError("tool_choice", "is required, but there are no `tools`")
    return [tool for tool in chat.tools if tool.name in allowed and chat.tool_choice != "none"]


def check_template_arguments(chat: Chat, template: ChatTemplate) -> None:
    """Clients send one set to every model, so a name that the template does not read is fine unless it is a typo."""
    if len(chat.template_arguments) > MAX_TEMPLATE_ARGUMENTS:
        raise InvalidRequestError("template_arguments", f"must have at most {MAX_TEMPLATE_ARGUMENTS} entries")
    for name in chat.template_arguments.keys() - template.argument_names:
        if name in template.reserved_names or name == "chat_template":
            raise InvalidRequestError("template_arguments", f"may not set {name}")
        if meant := difflib.get_close_matches(quoted(name), template.argument_names, n=1, cutoff=0.87):
            raise InvalidRequestError("template_arguments", f"has {quoted(name)}, and the template reads {meant[0]}")

"""Finds out what a chat template takes, by rendering sample conversations and looking for their words in the prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from phalanx_router.chat.completion import completed
from phalanx_router.chat.formats import dumps
from phalanx_router.chat.history import THINKING_PART, Conventions, adapt, message_entries, tool_entries
from phalanx_router.chat.known_formats import CALL_FORMATS
from phalanx_router.chat.patterns import atoms
from phalanx_router.chat.template import ChatTemplate
from phalanx_router.chat.types import ChatMessage, FunctionCall, FunctionTool

# No template has these words of its own, and each is one atom of a pattern.
QUESTION, TEXT, THOUGHT, OTHER, LATER = "qzquestion", "qztext", "qzthought", "qzother", "qzlater"
NAMES, KEYS, VALUES = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb"), ("qzvaluea", "qzvalueb")
IDS = ("qzcallida", "qzcallidb")
_DESCRIPTION = "qzdescription"
TOOLS = [
    FunctionTool(name, _DESCRIPTION, {"type": "object", "properties": properties, "required": []})
    for name in NAMES
    for properties in [{key: {"type": "string", "description": "A word."} for key in KEYS}]
]
USER = ChatMessage("user", QUESTION)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", THINKING_PART, "tool_plan")


def calling(*arguments: Mapping[str, Any], text: str = "", reasoning: str = "") -> ChatMessage:
    calls = [FunctionCall(IDS[index], NAMES[index], dumps(each)) for index, each in enumerate(arguments)]
    return ChatMessage("assistant", text, reasoning, calls)


class Prober:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.conventions = Conventions()
        self._find_conventions()

    def render(self, *messages: ChatMessage, tools: Sequence[FunctionTool] = TOOLS, **variables: Any) -> str:
        """Empty if the template refuses."""
        adapted = adapt(message_entries(messages), tool_entries(tools), self.conventions, CALL_FORMATS["hermes"])
        is_answered = messages[-1].role == "assistant"
        variables["add_generation_prompt"] = not is_answered
        return self.template.try_out(**adapted, **variables) or self.template.try_out(**completed(adapted), **variables)

    def _find_conventions(self) -> None:
        """Each step relies on those before it. The first option that works is kept."""
        answer, later = ChatMessage("assistant", TEXT), ChatMessage("user", LATER)
        system, first = ChatMessage("system", OTHER), {KEYS[0]: VALUES[0]}
        call, calls = calling(first), calling(first, {KEYS[1]: VALUES[1]})
        result, second_result = (
            ChatMessage("tool", text, tool_call_id=id_) for text, id_ in zip((OTHER, TEXT), IDS, strict=True)
        )

        def parts_for(role: str) -> list[frozenset[str]]:
            return [self.conventions.part_roles, self.conventions.part_roles | {role}]

        self._choose([USER], part_roles=parts_for("user"))
        self._choose([USER, answer, later], needs_reasoning_key=(False, True), part_roles=parts_for("assistant"))
        if not self._choose([system, USER], part_roles=parts_for("system")):
            self._set(system="nowhere")
        else:
            self._choose([replace(system, content=THOUGHT), USER, answer, system, later], system=("anywhere", "first"))
            plain, trailed = (atoms(self.render(*each, tools=()).rstrip()) for each in ([USER], [USER, system]))
            if plain[-1:] != trailed[-1:]:
                self._set(system="first")  # only the end of the user's turn tells the model to answer
        self._choose([USER, later, answer, replace(answer, content=OTHER)], needs_alternation=(False, True))
        self._choose([answer, USER], needs_user_first=(False, True))
        if not self._shows([system]) and self.conventions.system != "nowhere":
            self._set(needs_user_first=True)
        self._set(shows_tools=_DESCRIPTION in self.render(USER) or NAMES[1] in self.render(USER))

        odd_id = replace(call, tool_calls=[replace(call.tool_calls[0], id="call_1")])
        ids = ("any", "nine characters", "name and index")
        if not self._choose([USER, odd_id], call_ids=ids, arguments_as_text=(False, True), no_content=("", None)):
            self._set(writes_calls=False)
        # Many templates write whatever role they are given, though their model has never seen this one.
        names_role = any(word in self.template.source for word in ("'tool'", '"tool"'))
        knows_results = names_role or self.conventions.writes_calls or self.conventions.shows_tools
        if not knows_results or not self._choose([USER, call, result], part_roles=parts_for("tool")):
            self._set(writes_results=False)
        self._choose([replace(system, content=THOUGHT), USER, call, result], system_needs_user_last=(False, True))
        self._choose([USER, calls, result, second_result], writes_parallel_calls=(True, False))
        self._choose([USER, call, result, later], needs_answer_after_results=(False, True))
        self._choose([USER, replace(call, content=TEXT), result], beside_calls=("all", "nothing"))

    def find_reasoning_key(self, thinking_on: Mapping[str, Any]) -> None:
        call = calling({KEYS[0]: VALUES[0]}, reasoning=THOUGHT)
        for thinking in (ChatMessage("assistant", TEXT, THOUGHT), call):  # some keep it only beside a call
            if self._choose([USER, thinking], thinking_on, reasoning_key=_REASONING_KEYS):
                break
        if self.conventions.beside_calls == "all" and not self.render(USER, replace(call, content=TEXT)):
            self._set(beside_calls="text")

    def _set(self, **values: Any) -> None:
        self.conventions = replace(self.conventions, **values)

    def _choose(self, messages: list[ChatMessage], variables: Mapping[str, Any] = {}, **options: Sequence[Any]) -> bool:
        before = self.conventions
        for values in product(*options.values()):
            self._set(**dict(zip(options, values, strict=True)))
            if self._shows(messages, variables):
                return True
        self.conventions = before
        return False

    def _shows(self, messages: list[ChatMessage], variables: Mapping[str, Any] = {}) -> bool:
        """Whether the prompt has all that was said, and has it as text and not as the data around it."""
        calls = [call for message in messages for call in message.tool_calls]
        prompt = self.render(*messages, tools=TOOLS if calls else (), **variables)
        said = [text for message in messages for text in (message.text, message.reasoning)]
        said += [word for word in VALUES for call in calls if word in call.arguments]
        leaks = ["'type': '", '"type": "text"', '"type": "thinking"', f'\\"{VALUES[0]}', "'arguments':"]
        leaks += [f"{{'{KEYS[0]}': '"]
        listed = self.render(USER, **variables) if calls else ""
        return (
            all(text in prompt for text in said)
            and all(prompt.count(call.name) > listed.count(call.name) for call in calls)
            and not any(prompt.count(leak) > listed.count(leak) for leak in leaks)
        )

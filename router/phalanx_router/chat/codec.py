"""A model's side of a chat: renders the prompt, and settles how the answer is constrained and parsed."""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar

from phalanx.internal.errors import FatalError
from phalanx_router.chat import checks
from phalanx_router.chat.answer_grammar import AnswerGrammar, AnswerShape
from phalanx_router.chat.detection import FormatChoice, detect_format
from phalanx_router.chat.history import Entry, attempts, message_entries, tool_entries
from phalanx_router.chat.markers import FormatMarkers
from phalanx_router.chat.parser import AnswerRules, Opening
from phalanx_router.chat.probing import Prober
from phalanx_router.chat.template import ChatTemplate
from phalanx_router.chat.thinking import ThinkingControls
from phalanx_router.chat.types import Chat, FunctionTool
from phalanx_router.chat.value_types import parameter_types
from phalanx_router.engine.types import Grammar
from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.text.grammars import LarkBuilder, LarkSource
from phalanx_router.text.tokenizer import Tokenizer

_SWITCH_NAMES = ("enable_thinking", "thinking")  # as clients put them among the template's arguments
_TAIL_CHARACTERS = 256
_KEPT_TOOL_SETS = 16  # an agent sends the same tools at every step

_Value = TypeVar("_Value")
LastChange = Callable[[list[Entry]], list[Entry]]  # to the messages, once they have been fitted to the template


@dataclass(frozen=True)
class AnswerPlan:
    rules: AnswerRules
    shown_ids: frozenset[int]  # the special tokens that the parser has to see
    grammar: LarkSource | None
    is_fresh_text: bool
    max_reasoning_tokens: int | None
    closing_ids: list[int]  # written for the model when it reaches that limit


@dataclass(frozen=True)
class _Keyed(Generic[_Value]):
    """Lets a cache take a value that has schemas in it, which cannot be hashed."""

    digest: bytes
    value: _Value = field(compare=False)


def _keyed(value: _Value) -> _Keyed[_Value]:
    return _Keyed(hashlib.sha256(repr(value).encode()).digest(), value)


class ChatCodec:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        choice: FormatChoice,
        default_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._template, self._default_arguments = tokenizer, template, default_arguments or {}
        prober = Prober(template)
        self._thinking = ThinkingControls(prober)
        prober.find_reasoning_key(self._thinking.variables(True))
        self.conventions = prober.conventions
        ends = [tokenizer.token_text(token_id) for token_id in sorted(tokenizer.eos_ids)]
        self.output, self.warnings = detect_format(prober, self._thinking, ends, tokenizer.response_template, choice)
        self.warnings = [*self.warnings, *self._check_default_arguments()]
        self._markers = cache(self._make_markers)
        self._grammar = lru_cache(_KEPT_TOOL_SETS)(self._make_grammar)
        self._types = lru_cache(_KEPT_TOOL_SETS)(lambda keyed: parameter_types(keyed.value, self.output))
        self._closing_ids = tokenizer.guard.encode(self.output.reasoning.close) if self.output.reasoning else []
        # llguidance knows these only by their ids: special tokens, and added ones that look like tags.
        self._opaque_ids = {
            text: token_id
            for token_id, text in self._added_tokens(with_calls=True).items()
            if token_id in tokenizer.special_ids or (text.startswith("<") and text.endswith(">"))
        }

    def render(self, chat: Chat, last_change: LastChange = list) -> tuple[str, Opening]:
        """The prompt, for the tokenizer's guard to encode. The template decides about start tokens."""
        checks.check_messages(chat)
        checks.callable_tools(chat)
        checks.check_template_arguments(chat, self._template)
        chat = self._with_defaults(chat)
        messages = self._tokenizer.guard.disguise(message_entries(chat.messages))
        if chat.continue_final_message:
            return self._render_unfinished(chat, messages, last_change)
        prompt, reasoning = self._render(chat, messages, last_change), self.output.reasoning
        opening = self.opening_of(prompt)
        if reasoning and opening is Opening.IN_REASONING and _reasoning_limit(chat) == 0:
            return prompt + reasoning.close, Opening.AFTER_REASONING
        return prompt, opening

    def _render_unfinished(self, chat: Chat, messages: list[Entry], last_change: LastChange) -> tuple[str, Opening]:
        said, reasoning = messages[-1]["content"], self.output.reasoning
        end_mark = f"{secrets.randbelow(10**20):020d}"  # which also keeps a template from trimming the text
        whole = self._render(chat, [*messages[:-1], {**messages[-1], "content": said + end_mark}], last_change)
        prompt, has_mark, _ = whole.rpartition(end_mark)
        if not has_mark:
            raise InvalidRequestError("continue_final_message", "cannot be used: the template drops that message")
        if reasoning is None:
            return prompt, Opening.IN_TEXT
        opened_at, closed_at = (chat.messages[-1].text.rfind(marker.strip()) for marker in reasoning)
        # Some templates take a last message for the start of the reasoning.
        was_open = self.opening_of(prompt.removesuffix(said.lstrip())) is Opening.IN_REASONING
        is_open = opened_at > closed_at or (was_open and closed_at < 0)
        return prompt, Opening.IN_REASONING if is_open else Opening.IN_TEXT

    def plan(self, chat: Chat, opening: Opening, answer: Grammar | None) -> AnswerPlan:
        """`answer` is the grammar of the text, if the request has one."""
        tools, grammar = checks.callable_tools(chat), None
        if answer is not None and chat.continue_final_message and chat.messages[-1].text and opening is Opening.IN_TEXT:
            raise InvalidRequestError(
                "continue_final_message", "cannot be used with a grammar, which covers a whole text"
            )
        needs_call = chat.tool_choice == "required"
        is_narrowed = chat.tool_choice != "none" and len(tools) < len(chat.tools)
        if answer is not None or needs_call or is_narrowed or any(tool.strict for tool in tools):
            shape = AnswerShape(opening, answer, tools, needs_call, chat.parallel_tool_calls)
            grammar = self._grammar(_keyed(shape))
        markers, shown_ids = self._markers(bool(tools), grammar is not None)
        types = self._types(_keyed(tools))
        if needs_call and opening is Opening.IN_TEXT:  # no more text can follow, so the call is at the start
            opening = Opening.AFTER_REASONING
        rules = AnswerRules(markers, opening, types, chat.parallel_tool_calls, has_answer_grammar=answer is not None)
        is_fresh = answer is None and not chat.continue_final_message
        limit = _reasoning_limit(self._with_defaults(chat))
        return AnswerPlan(rules, shown_ids, grammar, is_fresh, limit, self._closing_ids)

    def _check_default_arguments(self) -> list[str]:
        """Returns warnings."""
        flag, arguments = "--default-chat-template-kwargs", self._default_arguments
        try:
            checks.check_template_arguments(Chat([], template_arguments=arguments), self._template)
        except InvalidRequestError as error:
            raise FatalError(f"{flag} {error.problem}") from error
        if not isinstance(arguments.get("enable_thinking", False), bool):  # to a template, "False" is true
            raise FatalError(f"{flag}: enable_thinking must be true or false, not {arguments['enable_thinking']!r}")
        unread = sorted(arguments.keys() - {*self._template.argument_names, *_SWITCH_NAMES})
        return [f"{name} in {flag} has no effect: the chat template does not read it" for name in unread]

    def _with_defaults(self, chat: Chat) -> Chat:
        """A request that says whether or how hard to think goes before the defaults, whichever words the two use."""
        if not self._default_arguments:
            return chat
        is_on = _thinks(chat)
        said = () if is_on is None else (*_SWITCH_NAMES, *self._thinking.variables(is_on, chat.reasoning_effort))
        defaults = {name: value for name, value in self._default_arguments.items() if name not in said}
        return replace(chat, template_arguments={**defaults, **chat.template_arguments})

    def _make_grammar(self, keyed: _Keyed[AnswerShape]) -> LarkSource:
        self._check_names(keyed.value.tools)
        builder = LarkBuilder(self._tokenizer.added_tokens.values())
        return AnswerGrammar(self.output, builder, self._opaque_ids).build(keyed.value)

    def _render(self, chat: Chat, messages: list[Entry], last_change: LastChange) -> str:
        disguise = self._tokenizer.guard.disguise
        tools = disguise(tool_entries(() if chat.tool_choice == "none" else chat.tools))
        read = self._template.argument_names
        variables = {
            **self._thinking.variables(_thinks(chat), chat.reasoning_effort),
            **disguise({name: value for name, value in chat.template_arguments.items() if name in read}),
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        for history in attempts(messages, tools, self.conventions, self.output.calls):
            try:
                return self._template.render(
                    deepcopy(variables | history | {"messages": last_change(history["messages"])})
                )
            except Exception as error:  # a template is a program, and odd messages can make it fail in any way
                problem = self._tokenizer.guard.reveal(str(error))
        raise InvalidRequestError("messages", f"was refused by the model's chat template: {problem}")

    def opening_of(self, prompt: str) -> Opening:
        tail = prompt[-_TAIL_CHARACTERS:].rstrip()
        text_open, reasoning = self.output.text.open.strip(), self.output.reasoning
        if text_open and tail.endswith(text_open):
            return Opening.IN_TEXT
        if reasoning is None or (tail.endswith(reasoning.close.strip()) and not self.output.closes_every_turn):
            return Opening.AFTER_REASONING
        return Opening.IN_REASONING if tail.endswith(reasoning.open.strip()) else Opening.UNDECIDED

    def _check_names(self, tools: Sequence[FunctionTool]) -> None:
        """A call that the grammar forces has to be one that the parser reads."""
        [opening, *_] = self._markers(True, True)[0].calls
        for tool in tools:
            written = self.output.calls.write([(tool.name, {})]).lstrip()
            if not (match := opening.whole.match(written)) or match["name"] != tool.name:
                raise InvalidRequestError("tools", f"has the name {quoted(tool.name)}, which this model cannot write")

    def _added_tokens(self, with_calls: bool) -> dict[int, str]:
        texts = "\0".join(self.output.texts(with_calls))
        return {
            token_id: text for token_id, text in self._tokenizer.added_tokens.items() if text.strip() and text in texts
        }

    def _make_markers(self, with_calls: bool, exact: bool) -> tuple[FormatMarkers, frozenset[int]]:
        added = self._added_tokens(with_calls)
        shown = self._tokenizer.special_ids & added.keys()
        return FormatMarkers(self.output, [added[each] for each in sorted(shown)], with_calls, exact), frozenset(shown)


def _thinks(chat: Chat) -> bool | None:
    """None leaves it to the template."""
    for given in (*(chat.template_arguments.get(name) for name in _SWITCH_NAMES), chat.enable_thinking):
        if isinstance(given, bool):
            return given
    return None if chat.reasoning_effort is None else chat.reasoning_effort != "none"


def _reasoning_limit(chat: Chat) -> int | None:
    """A template may have no switch, and a model may not heed it."""
    return 0 if _thinks(chat) is False else chat.max_reasoning_tokens

"""One grammar for a whole chat answer: its reasoning, and then text or calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from phalanx_router.chat.argument_grammar import argument_grammar
from phalanx_router.chat.formats import OutputFormat
from phalanx_router.chat.lexemes import SPACE, Lexemes
from phalanx_router.chat.markers import trigger_of
from phalanx_router.chat.parser import Opening
from phalanx_router.chat.patterns import NAME, atoms
from phalanx_router.chat.types import FunctionTool
from phalanx_router.engine.types import Grammar
from phalanx_router.text.grammars import LarkBuilder, LarkSource

_Speller = Callable[[str, Mapping[str, str]], str]


class AnswerShape(NamedTuple):
    """All of a request that its grammar depends on."""

    opening: Opening
    text: Grammar | None
    tools: Sequence[FunctionTool]  # that may be called
    needs_call: bool
    allows_several_calls: bool


class AnswerGrammar:
    def __init__(self, output: OutputFormat, builder: LarkBuilder, token_ids: Mapping[str, int]) -> None:
        self._output, self._builder, self._lexemes = output, builder, Lexemes(builder, token_ids)

    def build(self, wanted: AnswerShape) -> LarkSource:
        output, lexemes = self._output, self._lexemes
        calls = _Calls(output, lexemes, wanted)
        is_in_text = wanted.opening is Opening.IN_TEXT
        text_open = "" if is_in_text else output.text.open
        choices = []
        if wanted.tools and (not is_in_text or wanted.needs_call):
            first = (output.before_calls if is_in_text else "") + output.calls.first
            spell: _Speller = lexemes.spell_after_space
            # Beside a text in a format, a model that began with a space by habit would be left with only calls.
            if wanted.text is not None and not text_open and not first[0].isspace():
                spell = lexemes.spell if trigger_of(first) else lexemes.spell_beside_json
            choices.append(calls.starting_with(first.lstrip(), spell))
        if not wanted.needs_call:
            text = self._free_text(calls, wanted) if wanted.text is None else self._fixed_text(wanted.text)
            choices.append(f"{lexemes.spell_after_space(text_open.lstrip())} {text}" if text_open else text)
        start = f"{self._reasoning(wanted.opening)} {self._builder.rule(' | '.join(choices))}"
        # A model that calls of its own accord knows the format, and the tokens that it has learnt it in.
        return self._builder.finish(start, may_force=wanted.needs_call or not wanted.tools)

    def _reasoning(self, opening: Opening) -> str:
        reasoning, lexemes = self._output.reasoning, self._lexemes
        if reasoning is None or opening not in (Opening.IN_REASONING, Opening.UNDECIDED):
            return ""
        closing = reasoning.close.strip()
        rest = lexemes.spell(closing, after=lexemes.without([closing]))
        rest += f" {self._builder.terminal(SPACE)}?" if reasoning.close[-1].isspace() else ""
        spell = lexemes.spell_after_space if reasoning.open[0].isspace() else lexemes.spell
        return rest if opening is Opening.IN_REASONING else f"({spell(reasoning.open.strip())} {rest})?"

    def _fixed_text(self, answer: Grammar) -> str:
        closing = self._output.text.close.rstrip()
        return self._builder.answer(answer) + (f" ({self._lexemes.spell(closing)})?" if closing else "")

    def _free_text(self, calls: "_Calls", wanted: AnswerShape) -> str:
        """Any text that does not start a call, and then perhaps calls."""
        output, lexemes = self._output, self._lexemes
        first = output.calls.first.lstrip()
        after_text = (output.before_calls + output.calls.first).lstrip()
        closing = output.text.close.strip()
        to_calls, to_end = trigger_of(after_text), trigger_of(output.text.close)
        starts = [output.reasoning.open.strip()] if output.reasoning and wanted.opening is Opening.UNDECIDED else []
        if not trigger_of(first) and not output.text.open:  # only a tool's name tells such a call from text
            lead, _, rest = first.partition(NAME)
            starts += [lead + tool.name + "".join(atoms(rest)[:1]) for tool in wanted.tools if "${" not in lead]
        text = lexemes.without([each for each in (to_calls, trigger_of(first), to_end) if each], starts=starts)
        # The lexer never goes back, so a text and the trigger that ends it are one lexeme.
        choices = [text]
        if to_calls and wanted.tools:
            rest = calls.starting_with(after_text.removeprefix(to_calls), lexemes.spell)
            choices.append(f"{lexemes.spell(to_calls, after=text)} {rest}")
        if to_end:
            choices.append(f"{lexemes.spell(to_end, after=text)} {lexemes.spell(closing.removeprefix(to_end))}")
        return self._builder.rule(" | ".join(choices))


class _Calls:
    def __init__(self, output: OutputFormat, lexemes: Lexemes, wanted: AnswerShape) -> None:
        self._lexemes, self._format, self._several = lexemes, output.calls, wanted.allows_several_calls
        arguments = argument_grammar(lexemes, output.calls.arguments)
        self._arguments = {}
        for tool in wanted.tools:
            is_checked = tool.strict or wanted.needs_call
            rule = arguments.checked(tool.name, tool.parameters or {}) if is_checked else arguments.unchecked
            self._arguments[tool.name] = rule

    def starting_with(self, first: str, spell: _Speller) -> str:
        between, last = self._format.between, self._lexemes.spell(self._format.last)
        more = f"{self._call(between, self._lexemes.spell)}*" if between is not None and self._several else ""
        return self._lexemes.builder.rule(f"{self._call(first, spell)} {more} {last}")

    def _call(self, head: str, spell: _Speller) -> str:
        calls = (f"{spell(head, {NAME: name})} {rule}" for name, rule in self._arguments.items())
        return self._lexemes.builder.rule(" | ".join(calls))

"""One grammar for a whole chat answer: its reasoning, and then text or calls."""

from collections.abc import Mapping, Sequence

from phalanx_router.chat.argument_grammar import ArgumentGrammar
from phalanx_router.chat.formats import OutputFormat
from phalanx_router.chat.lexemes import SPACE, Lexemes
from phalanx_router.chat.markers import trigger_of
from phalanx_router.chat.parser import Opening
from phalanx_router.chat.patterns import NAME, atoms
from phalanx_router.chat.types import Chat, FunctionTool
from phalanx_router.engine.types import Grammar
from phalanx_router.text.grammars import LarkBuilder, LarkSource


class AnswerGrammar:
    def __init__(self, output: OutputFormat, builder: LarkBuilder, token_ids: Mapping[str, int]) -> None:
        self._output, self._builder, self._lexemes = output, builder, Lexemes(builder, token_ids)

    def build(self, chat: Chat, tools: Sequence[FunctionTool], opening: Opening, answer: Grammar | None) -> LarkSource:
        """`tools` are those that may be called, and `answer` is the grammar of the text."""
        output, spell = self._output, self._lexemes.spell
        is_required = chat.tool_choice == "required"
        calls = _Calls(output, self._lexemes, tools, is_required, chat.parallel_tool_calls)
        has_text_open = bool(output.text.open) and opening is not Opening.IN_TEXT
        choices = []
        if tools and (opening is not Opening.IN_TEXT or is_required):
            first = output.calls.first.lstrip()
            if opening is Opening.IN_TEXT:
                first = (output.before_calls + output.calls.first).lstrip()
            beside_json = answer is not None and not has_text_open and first[0] in "{[" and not trigger_of(first)
            choices.append(calls.starting_with(first, after="" if answer else SPACE, beside_json=beside_json))
        if not is_required:
            text = self._free_text(calls, tools, opening) if answer is None else self._fixed_text(answer)
            choices.append(f"{spell(output.text.open.lstrip(), after=SPACE)} {text}" if has_text_open else text)
        return self._builder.finish(f"{self._reasoning(opening)} {self._builder.rule(' | '.join(choices))}")

    def _reasoning(self, opening: Opening) -> str:
        reasoning, lexemes = self._output.reasoning, self._lexemes
        if reasoning is None or opening not in (Opening.IN_REASONING, Opening.UNDECIDED):
            return ""
        closing, space = reasoning.close.strip(), reasoning.close[len(reasoning.close.rstrip()) :]
        rest = lexemes.spell(closing, after=lexemes.without([closing])) + (f" {lexemes.spell(space)}?" if space else "")
        if opening is Opening.IN_REASONING:
            return rest
        lead = SPACE if reasoning.open[0].isspace() else ""
        return f"({lexemes.spell(reasoning.open.strip(), after=lead)} {rest})?"

    def _fixed_text(self, answer: Grammar) -> str:
        closing = self._output.text.close.strip()
        return self._builder.answer(answer) + (f" ({self._lexemes.spell(closing)})?" if closing else "")

    def _free_text(self, calls: "_Calls", tools: Sequence[FunctionTool], opening: Opening) -> str:
        """Any text that does not start a call, and then perhaps calls."""
        output, lexemes = self._output, self._lexemes
        first = output.calls.first.lstrip()
        after_text = (output.before_calls + output.calls.first).lstrip()
        triggers = [trigger_of(each) for each in (after_text, first, output.text.close)]
        starts = [output.reasoning.open.strip()] if output.reasoning and opening is Opening.UNDECIDED else []
        if not triggers[1] and not output.text.open:  # only a tool's name tells such a call from text
            lead, _, rest = first.partition(NAME)
            starts += [lead + tool.name + "".join(atoms(rest)[:1]) for tool in tools if "${" not in lead]
        text = lexemes.without(list(filter(None, triggers)), starts=starts)
        choices = [text]
        if triggers[0]:
            rest = calls.starting_with(after_text.removeprefix(triggers[0]))
            choices.append(f"{lexemes.spell(triggers[0], after=text)} {rest}")
        if triggers[2]:
            rest = lexemes.spell(output.text.close.strip().removeprefix(triggers[2]))
            choices.append(f"{lexemes.spell(triggers[2], after=text)} {rest}")
        return self._builder.rule(" | ".join(choices))


class _Calls:
    def __init__(
        self, output: OutputFormat, lexemes: Lexemes, tools: Sequence[FunctionTool], checks_all: bool, several: bool
    ) -> None:
        self._lexemes, self._format, self._several = lexemes, output.calls, several
        arguments = ArgumentGrammar(lexemes, output.calls.arguments)
        self._arguments = {
            tool.name: arguments.checked(tool.name, tool.parameters or {})
            if tool.strict or checks_all
            else arguments.unchecked
            for tool in tools
        }

    def starting_with(self, first: str, after: str = "", beside_json: bool = False) -> str:
        between, last = self._format.between, self._lexemes.spell(self._format.last)
        more = f"{self._call(between)}*" if between is not None and self._several else ""
        return self._lexemes.builder.rule(f"{self._call(first, after, beside_json)} {more} {last}")

    def _call(self, head: str, after: str = "", beside_json: bool = False) -> str:
        lexemes = self._lexemes

        def spelled(name: str) -> str:
            if beside_json:
                return lexemes.spell_beside_json(head.replace(NAME, name))
            return lexemes.spell(head, {NAME: name}, after)

        return lexemes.builder.rule(" | ".join(f"{spelled(name)} {rule}" for name, rule in self._arguments.items()))

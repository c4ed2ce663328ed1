"""Derives a model's output format from what its chat template writes for sample answers."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from phalanx_router.chat.formats import CallFormat, LiteralArguments, Markers, OutputFormat, TagArguments
from phalanx_router.chat.patterns import ID, INDEX, KEY, NAME, TAG, atoms, common_end, common_start, pattern
from phalanx_router.chat.probing import IDS, KEYS, NAMES, TEXT, THOUGHT, VALUES, calling
from phalanx_router.chat.samples import Samples
from phalanx_router.chat.types import ChatMessage

_HOLES = dict.fromkeys(NAMES, NAME) | dict.fromkeys(IDS, ID) | dict.fromkeys(KEYS, KEY)
_SENTINEL = re.compile("|".join(_HOLES))
_ONE = {KEYS[0]: VALUES[0]}
_CDATA = Markers("<![CDATA[", "]]>")
_NUMBER = 7654321
_TYPED = {"integer": _NUMBER, "number": _NUMBER + 0.5, "boolean": True, "array": [_NUMBER], "object": {"a": 1}}
# A call with one argument in brackets, with \0 for the value.
_LITERAL = re.compile(
    r"""(?P<head>.*?)(?P<open>[{(])\s*["']?\$\{key\}["']?\s*[:=]\s*(?P<quote>\S+)\0(?P=quote)\s*[})](?P<tail>.*)""",
    re.DOTALL,
)


def derive_reasoning(samples: Samples, prompts: list[str]) -> Markers | None:
    """`prompts` are the generation prompts with thinking on, off and left alone."""
    before, _, rest = samples.rendered(ChatMessage("assistant", TEXT, THOUGHT)).partition(THOUGHT)
    closing, has_text, _ = rest.partition(TEXT)
    if not has_text or not closing.strip():
        return None
    # What the thought has before it beyond the generation prompts is what opens the reasoning.
    header = common_start(before, *(each for each in prompts if common_start(before, each)))
    opening = before[len(header) :]
    if not opening.strip():  # the generation prompt has it too, or only the generation prompt has it
        tags = list(TAG.finditer(before))
        opening = samples.prompt[len(header) :] if before.strip() != samples.prompt.strip() else ""
        if not opening.strip() or closing.strip() in opening:
            opening = before[tags[-1].start() :] if tags else ""
    if not opening.strip():
        return None
    plain = samples.rendered(ChatMessage("assistant", TEXT)).partition(TEXT)[0].removeprefix(header)
    if plain.strip() and atoms(closing.strip())[0] not in plain:  # then it opens the text, with reasoning or without
        closing = closing.removesuffix(plain)
    return Markers(opening, closing)


def derive_format(samples: Samples, reasoning: Markers | None, default_calls: CallFormat) -> OutputFormat:
    """Its calls are `default_calls` if the template writes none that can be told apart."""
    samples.set_reasoning(reasoning)
    written = samples.written
    opening, has_text, closing = written(ChatMessage("assistant", TEXT)).partition(TEXT)
    closing += samples.guessed_end  # a grammar has to let the model write it
    text = Markers(*(part if has_text and part.strip() else "" for part in (opening, closing)))
    if reasoning and text.open:
        reasoning = reasoning._replace(close=reasoning.close.removesuffix(text.open))
    if not samples.has_calls:
        return OutputFormat(default_calls, reasoning, text)
    before_calls = ""

    def written_calls(*arguments: dict[str, Any]) -> str:
        whole = _with_holes(written(calling(*arguments)))
        return whole.removeprefix(text.open + before_calls) if text.open and before_calls else whole

    before_text, _, after_text = _with_holes(written(calling(_ONE, text=TEXT))).partition(TEXT)
    framing = (before_text,) if text.open and NAME in after_text and before_text != text.open else ()
    if NAME in after_text:
        lead = written_calls(_ONE).partition(NAME)[0]
        lead = "" if text.open and lead.startswith(text.open) else lead.lstrip()
        before_calls = after_text.partition(NAME)[0].removesuffix(lead)
        before_calls = before_calls if before_calls.strip() else ""
    return OutputFormat(
        _derive_calls(written_calls, samples.has_parallel_calls) or default_calls,
        reasoning,
        text,
        before_calls,
        framing=framing,
    )


def _with_holes(text: str) -> str:
    return _SENTINEL.sub(lambda match: _HOLES[match[0]], text)


def _with_index(text: str) -> str:
    """Some templates number the calls."""
    return re.sub(r'(?<=[":])[012](?!\w)', INDEX, text)


def _derive_calls(written: Callable[..., str], in_parallel: bool) -> CallFormat | None:
    """What stands around one call's value, less what belongs to the argument, opens and closes the calls."""
    one = written(_ONE)
    if one.count(VALUES[0]) != 1 or NAME not in one.partition(VALUES[0])[0] or KEY not in one:
        return None
    two = written(_ONE, {KEYS[0]: VALUES[1]}).partition(VALUES[0])[2] if in_parallel else ""
    gap = two.partition(VALUES[1])[0] if VALUES[1] in two else None  # from the first call's value to the second's
    before, _, after = one.partition(VALUES[0])
    arguments: LiteralArguments | TagArguments
    if literal := _LITERAL.fullmatch(f"{before}\0{after}"):
        quote = "" if literal["quote"] in "\"'" else literal["quote"]
        arguments = LiteralArguments("()" if literal["open"] == "(" else "{}", quote)
        opening, closing = before[len(literal["head"]) :], after[: len(after) - len(literal["tail"])]
    else:
        arguments = _derive_tags(written, before, after)
        opening, closing = arguments.opening, arguments.closing
        if not closing.strip() or not opening.partition(KEY)[0].strip():
            return None
    between = gap and _with_index(gap.removeprefix(closing).removesuffix(opening))
    first = _with_index(before.removesuffix(opening))
    last = (two.partition(VALUES[1])[2] or after).removeprefix(closing).rstrip()  # DeepSeek's ends only a list of two
    return CallFormat(first, between if between and NAME in between else None, last, arguments)


def _derive_tags(written: Callable[..., str], before: str, after: str) -> TagArguments:
    """`before` and `after` stand around the value of a call with one argument."""
    lead, _, after_key = before.rpartition(KEY)
    after_first = written(dict(zip(KEYS, VALUES, strict=True))).partition(VALUES[0])[2]
    gap = after_first.partition(VALUES[1])[0].rpartition(KEY)[0]  # from the first of two values to the second key
    # Where a call without arguments goes another way, the first argument has begun.
    opening = common_end(lead[len(common_start(lead, written({}))) :], gap)
    opening = opening if TAG.search(opening) or "<" in opening else common_end(lead, gap)[-1:] + opening
    closing = common_start(gap.removesuffix(opening), after)
    # What stands both before the closing tag and after it stands before every tag, the next opening one included.
    parts = atoms(closing)
    size = max((size for size in range(1, len(parts) // 2 + 1) if parts[:size] == parts[-size:]), default=0)
    prefix = "".join(parts[:size])
    if prefix and lead.endswith(prefix + opening):
        opening, closing = prefix + opening, closing.removesuffix(prefix)
    tags = TagArguments(opening + KEY + after_key, closing)

    if _CDATA.open in written({KEYS[0]: "<&>\n"}):
        tags = replace(tags, escape=_CDATA)
    # A list may be written as tags too, and an opening tag may name the value's type.
    values = {kind: written({KEYS[0]: value}).partition(opening + KEY)[2] for kind, value in _TYPED.items()}
    if item := pattern(tags.opening).whole.match(written({KEYS[0]: _TYPED["array"]}).partition(tags.opening)[2]):
        tags = replace(tags, item_key=item["key"])
    typed = {kind: "".join(atoms(rest)[: len(atoms(after_key))]) for kind, rest in values.items()}
    typed["null"] = typed["integer"] if typed["integer"] == typed["array"] else after_key.replace("string", "null")
    return replace(
        tags, typed_openings={kind: opening + KEY + each for kind, each in typed.items() if each != after_key}
    )

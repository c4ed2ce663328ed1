"""An output format's patterns, sorted by where the parser looks for them. Made once per format."""

import re
from dataclasses import dataclass

from phalanx_router.chat.formats import CallFormat, LiteralArguments, OutputFormat
from phalanx_router.chat.patterns import ID, NAME, TAG, Pattern, atoms, pattern

_GAPS = ("", ", ", "; ")  # between two calls
# An opening that has the name in a JSON object, or in a list of them.
_ENVELOPE = re.compile(r'(?P<lead>[^{$]*?)\[?\s*\{\s*"[^{]*\$\{name\}.*', re.DOTALL)


@dataclass(frozen=True, eq=False)
class CallMarkers:
    """Each opening runs to the start of the arguments, and takes their bracket along."""

    format: CallFormat
    openings: list[Pattern]
    sequels: list[Pattern]  # openings of a further call
    closers: list[Pattern]  # in order; any may be missing
    ends: list[Pattern]  # all of the closers at once, and then each
    # Up to the bracket of a JSON object or list that holds name and arguments, in an order that cannot be streamed.
    envelopes: list[Pattern]

    @staticmethod
    def of(calls: CallFormat, before_calls: str, exact: bool) -> "CallMarkers":
        inner = calls.arguments
        bracket = inner.brackets[0] if isinstance(inner, LiteralArguments) else ""
        first = (calls.first + bracket).strip()
        openings = [first, (before_calls + calls.first + bracket).strip()]
        sequels = [(calls.between + bracket).strip()] if calls.between is not None else []
        closers, envelopes = [calls.last.strip()], list[str]()
        if not exact:  # models leave out outer tags, and put several calls into one pair of them
            shortened = _without_outer_markers(first)
            openings += [each for each in shortened if each[0] == "<" and not calls.only_at_start]
            sequels += [gap + each for each in (first, *shortened) for gap in _GAPS]
            closers = _closers_in(calls.last)
            if envelope := _ENVELOPE.fullmatch(first):
                sequels += [gap + "{" for gap in _GAPS]
                if envelope["lead"].strip():
                    envelopes = [envelope["lead"] + "{", envelope["lead"] + "["]
                elif calls.only_at_start:
                    envelopes = ["{"]
        ends = [calls.last.rstrip(), *filter(TAG.fullmatch, closers), *closers[:1], *sequels[:1]]
        groups = (dict.fromkeys(openings), dict.fromkeys(sequels), closers, dict.fromkeys(ends), envelopes)
        return CallMarkers(calls, *([pattern(text, exact) for text in each if text] for each in groups))


def _without_outer_markers(opening: str) -> list[str]:
    """What is left of it from each tag or brace before the name."""
    parts = atoms(opening)
    return ["".join(parts[index:]) for index in range(parts.index(NAME)) if parts[index][0] in "<{"]


def _closers_in(last: str) -> list[str]:
    closers = [atom for atom in atoms(last) if not atom.isspace()]
    if ID in closers:  # without its quotes it would match any word
        closers[closers.index(ID) - 1 : closers.index(ID) + 2] = [f'"{ID}"']
    return closers


class FormatMarkers:
    def __init__(self, output: OutputFormat, special_tokens: list[str], with_calls: bool, exact: bool) -> None:
        """`exact` goes with a grammar: a call in any other spelling would have escaped it."""
        self.exact = exact

        def patterns(*texts: str) -> list[Pattern]:
            return [pattern(text.strip(), exact) for text in texts if text.strip()]

        opening, closing = output.reasoning or ("", "")
        self.reasoning_open, self.reasoning_close = patterns(opening), patterns(closing)
        self.text_open = [pattern(output.text.open.lstrip(), exact)] if output.text.open else []
        self.text_close = patterns(output.text.close)
        wrappers = (*output.text, output.before_calls, *output.framing)
        self.framing = patterns(*filter(TAG.search, wrappers))
        self.special_tokens = [pattern(token, exact=True) for token in special_tokens]  # left over from a marker

        formats = () if not with_calls else (output.calls,) if exact else (output.calls, *output.other_calls)
        self.calls: dict[Pattern, CallMarkers] = {}
        for markers in (CallMarkers.of(each, output.before_calls, exact) for each in formats):
            for each in (*markers.openings, *markers.envelopes):
                self.calls.setdefault(each, markers)
        self.calls_at_start = list(self.calls)
        # A grammar can keep a text from starting a call only where that has a trigger.
        self.calls_in_text = [
            each
            for each, markers in self.calls.items()
            if not markers.format.only_at_start and (not exact or trigger_of(each.text))
        ]
        own = [each for each in self.calls_in_text if self.calls[each].format is output.calls and trigger_of(each.text)]
        self.calls_in_reasoning = [] if exact else own


def trigger_of(marker: str) -> str:
    """The start of a marker that no plain text would have, or nothing if it has none."""
    lead = marker.lstrip().partition("${")[0]
    if tag := TAG.search(lead):
        return lead[: tag.end()]
    return lead if lead.startswith("<") and len(lead) > 1 else ""

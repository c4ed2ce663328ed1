"""Numbers between bounds: tests a value against them, and writes the Lark for all that lie between them."""

import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from phalanx_router.text.json_schema.nodes import Node

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_LARGEST_EXACT = 2**53 - 1
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))


@dataclass(frozen=True)
class NumberRange:
    low: Decimal | None  # both are included
    high: Decimal | None
    steps: tuple[float, ...]
    is_whole: bool

    @classmethod
    def of(cls, nodes: Iterable[Node], is_whole: bool) -> "NumberRange":
        bounds: dict[int, list[Decimal]] = {1: [], -1: []}
        steps = []
        for node in nodes:
            steps += [node.keywords["multipleOf"]] if "multipleOf" in node.keywords else []
            for inclusive, exclusive, inward in _BOUNDS:
                closed, opened = node.keywords.get(inclusive), node.keywords.get(exclusive)
                if isinstance(opened, bool):  # as in draft 4 and OpenAPI 3.0
                    opened = closed if opened else None
                for bound, is_open in ((closed, False), (opened, True)):
                    if bound is not None:
                        bounds[inward].append(_nearest_inside(bound, inward, is_open, is_whole))
        return cls(max(bounds[1], default=None), min(bounds[-1], default=None), tuple(steps), is_whole)

    @property
    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        low, high, steps = Fraction(self.low), Fraction(self.high), [Fraction(repr(step)) for step in self.steps]
        return low > high or any(high - high % step < low for step in steps)

    def holds(self, value: float) -> bool:
        exact = Decimal(repr(value))
        return (
            (self.low is None or exact >= self.low)
            and (self.high is None or exact <= self.high)
            and not any(Fraction(exact) % Fraction(repr(step)) for step in self.steps)
        )

    def terminal(self, define: Callable[[str], str]) -> str:
        """For a range that has no steps. Only an unbounded number may have an exponent."""
        digits = _WHOLE + ("" if self.is_whole else _FRACTION)
        if self.low is None and self.high is None:
            return define(f"/-?{digits}{'' if self.is_whole else '([eE][+-]?[0-9]{1,3})?'}/")
        signs = []
        if self.high is None or self.high >= 0:
            signs.append(define(_between(digits, self.low, self.high)))
        if self.low is None or self.low < 0:
            low, high = (None if bound is None else bound.copy_negate() for bound in (self.high, self.low))
            signs.append(f'"-" {define(_between(digits, low, high))}')
        return define(" | ".join(signs))

    def stepped_rule(self) -> str:
        """Divisibility has no short regex, and llguidance's own compiler has an automaton for it."""
        schema: dict[str, object] = {"type": "integer" if self.is_whole else "number"}
        for keyword, bound, inward in (("minimum", self.low, 1), ("maximum", self.high, -1)):
            if bound is not None:
                # Moved to a multiple, as it holds bounds in doubles and writes them out digit by digit.
                step = Fraction(repr(self.steps[0]))
                count = math.ceil(max(Fraction(bound) * inward, Fraction(-_LARGEST_EXACT)) / step)
                schema[keyword] = float(min(count * step, Fraction(2**1023)) * inward)
        schema["allOf"] = [{"multipleOf": step} for step in self.steps]
        return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def _nearest_inside(bound: float, inward: int, is_open: bool, is_whole: bool) -> Decimal:
    if is_whole:
        return Decimal(inward * (math.floor(bound * inward) + 1 if is_open else math.ceil(bound * inward)))
    # A reader rounds to a double, so 0.99999999999999999 is not below 1.
    inside = math.nextafter(bound, inward * math.inf) if is_open else bound
    return Decimal(repr(inside) if math.isfinite(inside) else inward * 2**1024)


def _between(digits: str, low: Decimal | None, high: Decimal | None) -> str:
    """Numbers without a sign."""
    parts = [f"/{digits}/"]
    parts += [_above(low, or_equal=True)] if low is not None and low > 0 else []
    parts += ["~" + _above(high.copy_abs(), or_equal=False)] if high is not None else []
    return " & ".join(parts)


def _above(bound: Decimal, or_equal: bool) -> str:
    """A number is larger if it has more digits before the point, or as many and sorts later."""
    whole, _, fraction = f"{bound:f}".partition(".")
    written = f"{whole}.{fraction}".rstrip("0").removesuffix(".")
    later, prefix = [], ""
    for run in re.finditer(r"(.)\1*", written if or_equal or "." in written else whole):
        digit, count = re.escape(run[1]), len(run[0])
        if digit.isdigit() and digit != "9":
            later.append(f"{prefix}{f'{digit}{{0,{count - 1}}}' if count > 1 else ''}[{int(digit) + 1}-9]")
        prefix += digit + (f"{{{count}}}" if count > 1 else "")
    later.append(prefix if or_equal else prefix + "[0.]*[1-9]")
    return rf"(/[0-9]{{{len(whole) + 1}}}[0-9.]*/ | /[0-9]{{{len(whole)}}}(\.[0-9]*)?/ & /({'|'.join(later)})[0-9.]*/)"

"""The string formats that are enforced. Any other is an annotation, as the JSON Schema specification has it."""

from functools import cache

from phalanx_router.text.json_schema.patterns import parse_pattern
from phalanx_router.text.json_schema.terms import Term

_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"{_MINUTE}:[0-5]\d(\.\d+)?"
_OFFSET = rf"(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@{_HOST}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = r"[\dA-Fa-f]"


def _groups(least: int, most: int) -> str:
    some = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})"
    return "" if not most else some if least else some + "?"


_IPV6 = "(" + "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]) + ")"
_IPV4_RANGE = rf"{_IPV4}(/(3[0-2]|[12]?\d))?"
_IPV6_RANGE = rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"


def _uri_text(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_SEGMENTS = f"(/{_uri_text(':@/')}*)?"
_AUTHORITY = rf"//({_uri_text(':')}*@)?({_uri_text('')}*|\[{_IPV6}\])(:\d*)?{_SEGMENTS}"
_ENDING = rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?"
_URI = rf"[A-Za-z][A-Za-z\d+.-]*:({_AUTHORITY}|/?({_uri_text(':@')}+{_SEGMENTS})?){_ENDING}"
_RELATIVE = rf"({_AUTHORITY}|/({_uri_text(':@')}+{_SEGMENTS})?|{_uri_text('@')}+{_SEGMENTS})?{_ENDING}"
_POINTER = "(/([^~]|~[01])*)?"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _CLOCK + _OFFSET,
    "date-time": f"{_DATE}T{_CLOCK}{_OFFSET}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE}"),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    # From pydantic and OpenAPI.
    **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _base64(r"[A-Za-z\d+/]")),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_RANGE,
    "ipv6interface": _IPV6_RANGE,
    "ipvanyinterface": f"{_IPV4_RANGE}|{_IPV6_RANGE}",
}
# zod gives the format `time` to a pattern that forbids the offset which the format requires.
_BESIDE_A_PATTERN = _FORMATS | {"time": rf"{_MINUTE}(:[0-5]\d(\.\d+)?)?{_OFFSET}?"}

_parsed = cache(parse_pattern)


def format_term(name: str, has_pattern: bool) -> Term | None:
    pattern = (_BESIDE_A_PATTERN if has_pattern else _FORMATS).get(name)
    return _parsed(f"^({pattern})$") if pattern else None

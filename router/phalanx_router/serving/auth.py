"""API keys, and which caller a request is from. Light enough for the launcher to check before it downloads."""

import base64
import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from phalanx.internal.errors import FatalError

REFUSAL = "this needs a valid API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`"


def gather_keys(given: Iterable[str], path: Path | None) -> list[str]:
    """No message quotes a key."""
    keys = {f"--api-key number {number}": key for number, key in enumerate(given, start=1)}
    if path is not None:
        try:
            lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            raise FatalError(f"cannot read {path} (--api-key-file) as UTF-8 text: {error}") from error
        listed = {f"line {index + 1} of {path}": line for index, line in enumerate(lines) if line and line[0] != "#"}
        if not listed:
            raise FatalError(f"{path} (--api-key-file) has no keys, and the server would be open")
        keys |= listed
    for place, key in keys.items():
        if not re.fullmatch(r"[!-~]+", key) or re.search(r"[\"',;]", key):
            raise FatalError(
                f"{place} must be one key, in printable ASCII without spaces, quotes, commas or semicolons"
            )
    return list(dict.fromkeys(keys.values()))


class ApiKeys:
    """With no keys, everyone is caller 0."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key.encode()) for key in keys]

    def __len__(self) -> int:
        return len(self._digests)

    def caller(self, headers: Mapping[str, str]) -> int | None:
        """The number of the key that the headers hold. The time that this takes says nothing about any key."""
        if not self._digests:
            return 0
        # Anthropic's clients may send both headers, and one of them a placeholder.
        presented = [_digest(_authorization_key(headers)), _digest(headers.get("x-api-key", "").strip().encode())]
        matches = [hmac.compare_digest(digest, known) for digest in presented for known in self._digests]
        return matches.index(True) % len(self._digests) if any(matches) else None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _authorization_key(headers: Mapping[str, str]) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    # A browser asks for a password, and then sends it by itself: also when another site's page makes the request.
    if scheme.lower() == "basic" and headers.get("sec-fetch-site") not in ("cross-site", "same-site"):
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            pass
    return b""

"""Remembers the requests that have crashed the shards, since clients send a failed request again by themselves.

The cause may pass, as a lack of memory does, so each is forgotten after a while.
"""

import hashlib
import math
import time
from array import array
from typing import NamedTuple

from phalanx.internal import shard_pb2 as pb
from phalanx_router.engine.output_processor import Choice
from phalanx_router.errors import InvalidRequestError

QUARANTINE_SECONDS = 600.0


class _Entry(NamedTuple):
    prompt_tokens: int
    digest: bytes
    needs_scoring: bool  # it crashed before its prompt logprobs were done, and may be harmless without them
    expires_at: float


class Quarantine:
    """Each entry has cost several restarts of the shards, so there are never many."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, choice: Choice) -> None:
        expires_at, is_scoring = time.monotonic() + QUARANTINE_SECONDS, not choice.sequence.reads_cache
        self._entries.append(_Entry(len(choice.valid.prompt_ids), _digest(choice), is_scoring, expires_at))

    def refusal(self, choice: Choice) -> InvalidRequestError | None:
        """Of a kind that clients do not retry."""
        now = time.monotonic()
        self._entries = [entry for entry in self._entries if entry.expires_at > now]
        for entry in self._entries:
            may_match = not entry.needs_scoring or not choice.sequence.reads_cache
            if may_match and entry.prompt_tokens == len(choice.valid.prompt_ids) and entry.digest == _digest(choice):
                seconds = math.ceil(entry.expires_at - now)
                problem = f"has crashed the shards with these parameters, and is refused for another {seconds} s"
                return InvalidRequestError("messages" if choice.valid.answer else "text", problem)
        return None


def _digest(choice: Choice) -> bytes:
    """Without the seed, which a retry usually gets anew. With the caller, who must learn nothing of others' prompts."""
    valid, sampling = choice.valid, pb.Sampling()
    sampling.CopyFrom(valid.sampling)
    sampling.ClearField("seed")
    parameters = (choice.sequence.caller, valid.adapter, valid.max_new_tokens, valid.max_draft_tokens)
    digest = hashlib.sha256(repr((parameters, sampling.SerializeToString(deterministic=True))).encode())
    digest.update(array("i", valid.prompt_ids))
    return digest.digest()

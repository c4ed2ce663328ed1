"""Which choices count as the same as one that has crashed the shards."""

import hashlib
from array import array
from functools import partial

from phalanx.internal import shard_pb2 as pb
from phalanx_router.engine.output_processor import Choice
from phalanx_router.errors import InvalidRequestError
from phalanx_router.lifecycle.quarantine import Quarantine


class ChoiceQuarantine:
    def __init__(self) -> None:
        self._quarantine = Quarantine("the shards")

    def add(self, choice: Choice) -> None:
        """One that crashed before its prompt logprobs were done may be harmless without them."""
        for scores_prompt in {True, _is_scoring(choice)}:
            self._quarantine.add((len(choice.valid.prompt_ids), scores_prompt), _digest(choice))

    def refusal(self, choice: Choice) -> InvalidRequestError | None:
        outline = (len(choice.valid.prompt_ids), _is_scoring(choice))
        return self._quarantine.refusal(
            "messages" if choice.valid.answer else "text", outline, partial(_digest, choice)
        )


def _is_scoring(choice: Choice) -> bool:
    return not choice.sequence.reads_cache


def _digest(choice: Choice) -> bytes:
    """Without the seed, which a retry usually gets anew. With the caller, who must learn nothing of others' prompts."""
    valid, sampling = choice.valid, pb.Sampling()
    sampling.CopyFrom(valid.sampling)
    sampling.ClearField("seed")
    endings = (valid.max_new_tokens, sorted(valid.end_ids), list(choice.stop))
    parameters = (choice.sequence.caller, valid.adapter, valid.max_draft_tokens, endings, choice.sequence.images)
    digest = hashlib.sha256(repr((parameters, sampling.SerializeToString(deterministic=True))).encode())
    digest.update(array("i", valid.prompt_ids))
    return digest.digest()

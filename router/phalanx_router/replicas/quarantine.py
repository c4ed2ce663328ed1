"""Which of a batch's items count as the same as one that has crashed the shards."""

import hashlib
from array import array
from functools import partial

from phalanx_router.engine.batch_item import BatchItem
from phalanx_router.errors import InvalidRequestError
from phalanx_router.lifecycle.quarantine import Quarantine


class ItemQuarantine:
    def __init__(self) -> None:
        self._quarantine = Quarantine("the shards")

    def add(self, item: BatchItem) -> None:
        """One that crashed before its prompt logprobs were done may be harmless without them."""
        for scores_prompt in {True, item.is_scoring_prompt}:
            self._quarantine.add((item.num_prompt_tokens, scores_prompt), _digest(item))

    def refusal(self, item: BatchItem) -> InvalidRequestError | None:
        outline = (item.num_prompt_tokens, item.is_scoring_prompt)
        return self._quarantine.refusal(item.field, outline, partial(_digest, item))


def _digest(item: BatchItem) -> bytes:
    """Without the seed, which a retry usually gets anew. With the caller, who must learn nothing of others' prompts."""
    digest = hashlib.sha256(repr((item.sequence.caller, item.parameters())).encode())
    digest.update(array("i", item.sequence.token_ids[: item.num_prompt_tokens]))
    return digest.digest()

"""Decides what fails the self-check, and makes all ranks fall back together to the plain code."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.distributed.process_group import GROUP_TIMEOUT, ProcessGroup
from phalanx_shard.platform.gpu import Gpu

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_INSTEAD = {"kernels": "the reference kernels", "graphs": "steps without graphs", "overlap": "serial steps"}
_AVOID = {"kernels": "--kernels reference", "graphs": "--cuda-graphs 0", "overlap": "--kernels reference"}
# A rank that fails amid a forward pass leaves its peers in a collective, and they never come to vote.
_STEP_TIMEOUT = timedelta(minutes=5)


class MismatchError(Exception):
    pass


def compare(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Each row may be off by this share of its length."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    errors, lengths = (actual.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    if not (errors <= tolerance * lengths).all():  # NaN fails too
        worst = (errors / lengths.clamp(min=1e-9)).max()
        raise MismatchError(f"{what} is off by {worst:.1%}, where {tolerance:.0%} is allowed")


class SelfCheck:
    def __init__(
        self, group: ProcessGroup, gpu: Gpu | None, failure_is_fatal: bool, failed_before: Sequence[str] = ()
    ) -> None:
        """`failed_before` are the parts that have failed in an earlier process."""
        self.fallbacks = list(failed_before)
        self._group, self._gpu, self._failure_is_fatal = group, gpu, failure_is_fatal

    def attempt(self, part: str, action: Callable[[], Result]) -> Result | None:
        """Every rank calls this. If the action fails on any of them, all get None."""
        result, cause = None, ""
        try:
            result = action()
        except (FatalError, torch.OutOfMemoryError):  # plain code would fare no better
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
            logger.error(f"the {part} failed the self-check: {cause}", exc_info=not isinstance(error, MismatchError))
        self._require_working_device(part)
        try:
            failed = self._group.ranks_where(
                bool(cause), _STEP_TIMEOUT if cause and part != "kernels" else GROUP_TIMEOUT
            )
        except TimeoutError:
            problem = f"the {part} failed the self-check, and the other shards are stuck; start with {_AVOID[part]}"
            raise FatalError(f"{problem}. {cause}") from None
        if not failed:
            return result
        verdict = f"the {part} failed the self-check on shard {', '.join(map(str, failed))}"
        if self._failure_is_fatal:
            raise FatalError(f"{verdict}, and --kernels tuned allows no fallback" + (cause and f": {cause}"))
        logger.error(f"FALLING BACK to {_INSTEAD[part]}, which are much slower: {verdict}")
        self.fallbacks.append(part)
        return None

    def _require_working_device(self, part: str) -> None:
        try:
            if self._gpu is not None:
                self._gpu.synchronize()
        except RuntimeError as error:
            problem = f"the GPU faulted in the self-check of the {part}; start with {_AVOID[part]}"
            raise FatalError(f"{problem}. {error}") from error

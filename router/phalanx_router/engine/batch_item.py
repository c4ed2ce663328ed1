"""What an engine runs: one sequence of a request, whether it is to be continued or pooled."""

from abc import ABC, abstractmethod
from typing import Protocol

from opentelemetry.trace import Span

from phalanx.internal import shard_pb2 as pb
from phalanx_router.errors import RequestError
from phalanx_router.images.prompt import PlacedImages
from phalanx_router.scheduling.sequence import Sequence
from phalanx_router.telemetry.decode_trace import DecodeTrace


class Listener(Protocol):
    """The request that an item belongs to. None of these may block or raise."""

    decode_trace: DecodeTrace | None  # if the request is traced, and generates

    def on_scheduled(self) -> Span:
        """A step is about to work on the request. Returns the span that the step belongs under."""

    def on_preempted(self) -> None: ...

    def on_replay(self, cause: str) -> None:
        """The shards have failed, and the next result will come from new ones."""

    def on_output(self, item: "BatchItem") -> None:
        """The item has a new last delta, or has been pooled."""

    def on_error(self, error: RequestError) -> None: ...


class BatchItem(ABC):
    images = PlacedImages()
    field = "text"  # of its request, for errors
    is_decode_traced = False

    def __init__(self, index: int, sequence: Sequence, listener: Listener) -> None:
        self.index, self.sequence, self.listener = index, sequence, listener
        self.num_prompt_tokens = len(sequence.token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequence.token_ids) - self.num_prompt_tokens

    @property
    def is_scoring_prompt(self) -> bool:
        return False

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def admit(self) -> pb.Admission:
        """Describe the sequence to the shards, which know nothing of its earlier admissions."""

    @abstractmethod
    def parameters(self) -> object:
        """All but its prompt, caller and seed that could make it crash the shards. Its repr is compared."""


class PooledItem(BatchItem):
    field = "input"

    def __init__(self, index: int, sequence: Sequence, pooling: pb.Pooling, listener: Listener) -> None:
        super().__init__(index, sequence, listener)
        self._pooling = pooling
        self.result: bytes | None = None

    @property
    def is_finished(self) -> bool:
        return self.result is not None

    def admit(self) -> pb.Admission:
        sequence = self.sequence
        return pb.Admission(
            id=sequence.admission,
            token_ids=sequence.token_ids,
            prompt_tokens=self.num_prompt_tokens,
            computed_tokens=sequence.cached_tokens,
            blocks=sequence.blocks,
            encoder_tokens=sequence.encoder_tokens,
            pooling=self._pooling,
        )

    def parameters(self) -> object:
        return self._pooling.skipped_tokens, self._pooling.second_text

    def finish(self, result: bytes) -> None:
        self.result = result
        self.listener.on_output(self)

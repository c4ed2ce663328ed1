"""The life of one generation request, whichever API it came through.

    with Call("grpc", headers) as call:
        await call.submit(registry.find(name), request)
        async for deltas in call.stream(): ...

However the block is left, the request's choices leave the engine and exactly one outcome is recorded.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from types import TracebackType
from typing import Any, Self

from opentelemetry.trace import Span

from phalanx_router.choice import Choice
from phalanx_router.errors import RequestError
from phalanx_router.model import Model
from phalanx_router.observation import CANCELLED, OK, Observation
from phalanx_router.requests import Delta, GenerateRequest, Timings, Usage

STALL_SECONDS = 60.0


class Call:
    model: Model

    def __init__(self, api: str, headers: Mapping[str, str]) -> None:
        self.id = uuid.uuid4().hex
        self.choices: list[Choice] = []
        self._observation = Observation(self.id, api, headers)
        self._seats = 0
        self._unfinished = 0
        # The batch never waits for a reader. A slow one costs this list, which the request's token limit bounds.
        self._unread: list[Delta] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._writing_since: float | None = None
        self._stall_check: asyncio.TimerHandle | None = None
        self.has_stalled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave_engine()
        if self._stall_check is not None:
            self._stall_check.cancel()
        if self._seats:
            self.model.return_seats(self._seats)
        if isinstance(error, Exception):
            outcome = error.outcome if isinstance(error, RequestError) else RequestError.outcome
        else:
            outcome = OK if self.is_finished and not self.has_stalled else CANCELLED
        self._observation.end(outcome, self.usage, self.choices)

    @property
    def is_finished(self) -> bool:
        return bool(self.choices) and not self._unfinished

    @property
    def timings(self) -> Timings:
        return self._observation.timings

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = {choice.valid.prompt_index: choice for choice in reversed(self.choices)}.values()
        return Usage(
            sum(len(choice.valid.prompt_ids) for choice in firsts),
            sum(choice.num_output_tokens for choice in self.choices),
            sum(choice.cached_tokens for choice in firsts),
        )

    async def submit(self, model: Model, request: GenerateRequest) -> None:
        """Validate the request and queue it, or raise a RequestError."""
        self.model = model
        self._take_seats(1)
        valid_choices = await model.validate(request)
        if self._error is not None:
            raise self._error
        if len(valid_choices) > 1:
            self._take_seats(len(valid_choices) - 1)
        self.choices = [
            Choice(index, valid, request, model.tokenizer, self) for index, valid in enumerate(valid_choices)
        ]
        self._unfinished = len(self.choices)
        self._observation.describe(model.info.model, request, self.choices)
        self._observation.enter("queue")
        for choice in self.choices:
            model.engine.add(choice)

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Yield whatever has come since the last time, until every choice has finished or one has failed.

        If passing it on takes too long, the caller has stopped reading, and the task is cancelled.
        """
        self._check_for_stall(asyncio.current_task())
        while self._unread or self._unfinished:
            if self._unread:
                deltas, self._unread = self._unread, []
                self._writing_since = time.monotonic()
                yield deltas
                self._writing_since = None
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def finish(self) -> None:
        async for _ in self.stream():
            pass

    def ranked(self, prompt_index: int = 0) -> list[Choice]:
        """A prompt's finished choices, likeliest first."""
        choices = (choice for choice in self.choices if choice.valid.prompt_index == prompt_index)
        return sorted(choices, key=lambda choice: -choice.mean_logprob)

    def on_scheduled(self) -> Span:
        if self._observation.phase == "queue":
            self._observation.enter("prefill")
        return self._observation.phase_span

    def on_preempted(self) -> None:
        self._observation.note("preempted")

    def on_replay(self, cause: str) -> None:
        self._observation.begin_replay(cause)

    def on_delta(self, delta: Delta) -> None:
        if self._observation.replay_span is not None:
            self._observation.end_replay()
        if self._observation.phase == "prefill":
            self._observation.enter("decode")
        if delta.finish_reason is not None:
            self._unfinished -= 1
            if not self._unfinished:
                self._observation.enter(None)
        if not self._unread:
            self.model.pacer.set_soon(self._changed)
        self._unread.append(delta)

    def on_error(self, error: RequestError) -> None:
        self._error = self._error or error
        self._leave_engine()
        self._changed.set()

    def _check_for_stall(self, task: asyncio.Task[Any] | None) -> None:
        """One slow timer per call, since one for each write would be a cost on every token."""
        if task and self._writing_since is not None and time.monotonic() - self._writing_since > STALL_SECONDS:
            self.has_stalled = task.cancel()
        else:
            self._stall_check = asyncio.get_running_loop().call_later(STALL_SECONDS / 4, self._check_for_stall, task)

    def _take_seats(self, count: int) -> None:
        self.model.take_seats(count)
        self._seats += count

    def _leave_engine(self) -> None:
        for choice in self.choices:
            self.model.engine.remove(choice)

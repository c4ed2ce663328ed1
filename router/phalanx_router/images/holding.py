"""Has one replica's first shard encode each sequence's images, and hold their features until the sequence leaves.

The router keeps only the files. New shards, or another replica, encode them again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx_router.engine.output_processor import Choice
from phalanx_router.errors import GenerationError, RequestError
from phalanx_router.images.reading import CheckedImage
from phalanx_router.replicas.shard_client import ShardClient

_MOST_CRASHES = 3  # while a request's image is being encoded


class ImageHolder:
    def __init__(
        self, shards: ShardClient, on_ready: Callable[[], None], fail: Callable[[Choice, RequestError], None]
    ) -> None:
        self._shards, self._on_ready, self._fail = shards, on_ready, fail
        self._holders: dict[Choice, int] = {}
        self._tasks: dict[Choice, asyncio.Task[None]] = {}
        self._numbers = count(1)
        self._dropped: list[int] = []
        self._turn = asyncio.Lock()  # a call that waited in the shard would take one of its few threads
        self._encoding: Choice | None = None
        self._crashes: Counter[Choice] = Counter()
        self._is_up = False

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def add(self, choice: Choice) -> None:
        if choice.valid.images.images:
            choice.sequence.is_ready, self._holders[choice] = False, next(self._numbers)
            if self._is_up:
                self._begin(choice)

    def remove(self, choice: Choice) -> None:
        if (holder := self._holders.pop(choice, None)) is not None:
            self._dropped.append(holder)
            del self._crashes[choice]
            if task := self._tasks.pop(choice, None):
                task.cancel()
                self._on_ready()
            self._encoding = None if self._encoding is choice else self._encoding

    def take_dropped(self) -> list[int]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def resume(self) -> None:
        self._is_up = True
        for choice in self._holders:
            self._begin(choice)

    def suspend(self, cause: str, is_crash: bool) -> None:
        """The shards hold nothing any more."""
        suspect, self._encoding, self._is_up = self._encoding, None, False
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        for choice in self._holders:
            choice.sequence.is_ready = False
        if is_crash and suspect in self._holders:
            self._crashes[suspect] += 1
            if self._crashes[suspect] == _MOST_CRASHES:
                self._fail(
                    suspect, GenerationError(f"encoding an image crashed the shards {_MOST_CRASHES} times: {cause}")
                )
        self._dropped.clear()

    def _begin(self, choice: Choice) -> None:
        self._tasks[choice] = asyncio.create_task(self._hold(choice))

    async def _hold(self, choice: Choice) -> None:
        hold = partial(self._call, self._holders[choice])
        images = {image.key: image for image in choice.valid.images.images}
        try:
            for key in (await hold(list(images))).missing:
                async with self._turn:
                    if not (await hold([key])).missing:  # another sequence has brought it meanwhile
                        continue
                    self._encoding = choice
                    reply = await hold([key], images[key])
                    self._encoding = None
                if reply.error:
                    del self._tasks[choice]
                    self._fail(choice, GenerationError(f"an image could not be encoded: {reply.error}"))
                    return
            choice.sequence.is_ready = True
            del self._tasks[choice]
        finally:
            self._on_ready()

    async def _call(self, holder: int, keys: Sequence[bytes], image: CheckedImage | None = None) -> pb.HoldImagesReply:
        request = pb.HoldImagesRequest(holder=holder, keys=keys, file=image.data if image else None)
        while True:
            try:
                return await self._shards.hold_images(request)
            except FatalError:  # if the shards have gone, this is cancelled meanwhile
                await asyncio.sleep(1)

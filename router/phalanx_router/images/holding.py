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
from phalanx_router.engine.batch_item import BatchItem
from phalanx_router.errors import GenerationError, RequestError
from phalanx_router.images.reading import CheckedImage
from phalanx_router.replicas.shard_client import ShardClient

_MOST_CRASHES = 3  # while a request's image is being encoded
_MOST_WAITING = 4  # sequences with features but no place in the batch. The KV cache bounds the others' features.


class ImageHolder:
    def __init__(
        self, shards: ShardClient, on_ready: Callable[[], None], fail: Callable[[BatchItem, RequestError], None]
    ) -> None:
        self._shards, self._on_ready, self._fail = shards, on_ready, fail
        self._holders: dict[BatchItem, int] = {}
        self._deferred: dict[BatchItem, None] = {}  # oldest first
        self._tasks: dict[BatchItem, asyncio.Task[None]] = {}
        self._numbers = count(1)
        self._dropped: list[int] = []
        self._turn = asyncio.Lock()  # a call that waited in the shard would take one of its few threads
        self._encoding: BatchItem | None = None
        self._crashes: Counter[BatchItem] = Counter()
        self._is_up = False

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def add(self, item: BatchItem, is_urgent: bool) -> None:
        """It is urgent if nothing else can run before it."""
        if item.images.images:
            item.sequence.is_ready, self._deferred[item] = False, None
            if is_urgent:
                self._take_on(item)
            self.fill_up()

    def fill_up(self) -> None:
        """For when sequences may have entered the batch."""
        while self._deferred and sum(each.sequence.admission is None for each in self._holders) < _MOST_WAITING:
            self._take_on(next(iter(self._deferred)))

    def remove(self, item: BatchItem) -> None:
        self._deferred.pop(item, None)
        if (holder := self._holders.pop(item, None)) is not None:
            self._dropped.append(holder)
            del self._crashes[item]
            if task := self._tasks.pop(item, None):
                task.cancel()
                self._on_ready()
            self._encoding = None if self._encoding is item else self._encoding
            self.fill_up()

    def take_dropped(self) -> list[int]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def resume(self) -> None:
        self._is_up = True
        for item in self._holders:
            self._begin(item)

    def suspend(self, cause: str, is_crash: bool) -> None:
        """The shards hold nothing any more."""
        suspect, self._encoding, self._is_up = self._encoding, None, False
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        for item in self._holders:
            item.sequence.is_ready = False
        if is_crash and suspect in self._holders:
            self._crashes[suspect] += 1
            if self._crashes[suspect] == _MOST_CRASHES:
                self._fail(
                    suspect, GenerationError(f"encoding an image crashed the shards {_MOST_CRASHES} times: {cause}")
                )
        self._dropped.clear()

    def _take_on(self, item: BatchItem) -> None:
        del self._deferred[item]
        self._holders[item] = next(self._numbers)
        if self._is_up:
            self._begin(item)

    def _begin(self, item: BatchItem) -> None:
        self._tasks[item] = asyncio.create_task(self._hold(item))

    async def _hold(self, item: BatchItem) -> None:
        hold = partial(self._call, self._holders[item])
        images = {image.key: image for image in item.images.images}
        try:
            for key in (await hold(list(images))).missing:
                async with self._turn:
                    if not (await hold([key])).missing:  # another sequence has brought it meanwhile
                        continue
                    self._encoding = item
                    reply = await hold([key], images[key])
                    self._encoding = None
                if reply.error:
                    del self._tasks[item]
                    self._fail(item, GenerationError(f"an image could not be encoded: {reply.error}"))
                    return
            item.sequence.is_ready = True
            del self._tasks[item]
        finally:
            self._on_ready()

    async def _call(self, holder: int, keys: Sequence[bytes], image: CheckedImage | None = None) -> pb.HoldImagesReply:
        request = pb.HoldImagesRequest(holder=holder, keys=keys, file=image.data if image else None)
        while True:
            try:
                return await self._shards.hold_images(request)
            except FatalError:  # if the shards have gone, this is cancelled meanwhile
                await asyncio.sleep(1)

"""Encodes images on a thread of its own, in pieces between the steps, and keeps their features in host memory."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from phalanx_shard.execution.turns import Turns
from phalanx_shard.platform.gpu import Gpu
from phalanx_shard.platform.resources import Cores

if TYPE_CHECKING:
    from phalanx_shard.vision.towers import Tower

_IDLE_BYTES = 512 << 20  # of features that no sequence holds
# A piece lasts at least so long, and as long as the step before it. So encoding has about half of the time.
_LEAST_PIECE_SECONDS = 0.03


class FeatureStore:
    """By image key. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._held: dict[int, set[bytes]] = {}

    def __getitem__(self, key: bytes) -> Tensor:
        return self._features[key]

    def hold(self, holder: int, keys: Sequence[bytes]) -> list[bytes]:
        """Returns those that are missing. They are held too, once they are put."""
        with self._lock:
            self._held.setdefault(holder, set()).update(keys)
            for key in filter(self._features.__contains__, keys):
                self._features.move_to_end(key)
            return [key for key in keys if key not in self._features]

    def put(self, key: bytes, features: Tensor) -> None:
        with self._lock:
            self._features[key] = features

    def drop(self, holders: Iterable[int] | None = None) -> None:
        """By default, all."""
        with self._lock:
            for holder in list(self._held) if holders is None else holders:
                self._held.pop(holder, None)
            held = set[bytes]().union(*self._held.values())
            idle = [key for key in self._features if key not in held]
            excess = sum(self._features[key].nbytes for key in idle) - _IDLE_BYTES
            for key in idle:
                if excess > 0:
                    excess -= self._features.pop(key).nbytes


class ImageEncoder:
    def __init__(self, tower: "Tower", turns: Turns, cores: Cores, gpu: Gpu | None) -> None:
        self.layout, self.store = tower.layout, FeatureStore()
        self._tower, self._turns, self._cores, self._gpu = tower, turns, cores, gpu
        self._thread = ThreadPoolExecutor(1, "images", initializer=self._claim_thread)
        self._is_wanted: Callable[[], bool] = lambda: True
        self._piece_ends_at: float | None = None  # None until the tower has taken a turn
        for module in (each for root in tower.modules for each in root.modules()):
            if next(module.children(), None) is None:
                module.register_forward_pre_hook(lambda *_: self._take_turns())

    def encode(self, key: bytes, file: bytes, is_wanted: Callable[[], bool]) -> None:
        """Raises CancelledError once it is no longer wanted."""
        self.store.put(key, self._thread.submit(self._in_pieces, lambda: self._tower.encode(file), is_wanted).result())

    def warm_up(self) -> None:
        """Takes as much of a GPU's memory as any image will."""
        self._thread.submit(self._in_pieces, self._tower.encode_largest, lambda: True).result()

    def _claim_thread(self) -> None:
        if self._cores.pinned:
            os.sched_setaffinity(0, self._cores.pinned)
        if self._gpu is not None:
            self._gpu.claim_thread()

    def _in_pieces(self, job: Callable[[], Tensor], is_wanted: Callable[[], bool]) -> Tensor:
        self._is_wanted, usual_threads = is_wanted, torch.get_num_threads()
        torch.set_num_threads(self._cores.count)
        try:
            return job()
        finally:
            torch.set_num_threads(usual_threads)
            if self._piece_ends_at is not None:
                self._turns.release()
                self._piece_ends_at = None

    def _take_turns(self) -> None:
        """Before each layer. Decoding and resizing come before the first, and need no turn."""
        if self._piece_ends_at is not None:
            if time.monotonic() < self._piece_ends_at:
                return
            self._turns.release()
        asked_at = time.monotonic()
        self._turns.acquire()
        self._piece_ends_at = time.monotonic() + max(_LEAST_PIECE_SECONDS, time.monotonic() - asked_at)
        if not self._is_wanted():
            raise CancelledError

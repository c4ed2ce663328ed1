"""The tensor-parallel process group and its collectives: all-reduce, gather and broadcast, over NCCL or gloo."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed

from phalanx_shard.distributed.rendezvous import Rendezvous, TcpRendezvous

# The router watches for stalls. This only has to outlast the slowest rank's loading.
GROUP_TIMEOUT = timedelta(hours=2)
# A GPU multiplies fastest at multiples of the first. Its 16-byte loads need multiples of the second.
_BEST_MULTIPLE, _LEAST_MULTIPLE = 64, 16


class GroupAbortedError(Exception):
    """This rank stopped waiting for its peers, so what it has computed since is garbage."""


class ProcessGroup:
    """A group of one. Larger groups override the collectives, which all ranks must call in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` things. Rank 0 also samples, so it never gets a larger part than another."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def share_width(self, width: int, rank: int | None = None) -> range:
        """A rank's part of a matrix's width: in multiples of 64 if it allows, unless equal parts are aligned too."""
        units, left_over = divmod(width, _BEST_MULTIPLE)
        if left_over or units < self.size or width % (_LEAST_MULTIPLE * self.size) == 0:
            return self.share(width, rank)
        own = self.share(units, rank)
        return range(own.start * _BEST_MULTIPLE, own.stop * _BEST_MULTIPLE)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks. May overwrite x."""
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Put the ranks' matrices, of these widths, side by side on rank 0. The other ranks get None."""
        return x

    def broadcast(self, ids: Tensor) -> Tensor:
        """Give every rank rank 0's int32 vector. All pass one of the same length, which may be overwritten."""
        return ids

    def ranks_where(self, condition: bool, timeout: timedelta = GROUP_TIMEOUT) -> list[int]:
        """Tell every rank on which of them a condition holds. Over NCCL and gloo it may raise TimeoutError."""
        votes = torch.zeros(1, self.size)
        votes[0, self.rank] = condition
        return [rank for rank, vote in enumerate(self.all_reduce(votes)[0].tolist()) if vote]

    def abort(self) -> None:
        """From another thread: stop waiting for peers, if this kind of group can."""

    def reset(self) -> None:
        """Start afresh. Every rank does this, with no collective running, before any begins the next."""


class TorchProcessGroup(ProcessGroup):
    """NCCL between GPUs, and gloo for the reference kernels on one host's CPU."""

    def __init__(self, rank: int, size: int, rendezvous: Rendezvous, device: torch.device) -> None:
        super().__init__(rank, size)
        if isinstance(rendezvous, TcpRendezvous):
            # Without the =, NCCL takes the name for a prefix. A host's own choice may be a faster private network.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={rendezvous.interface}")
            self._store = rendezvous.open_store(GROUP_TIMEOUT)
        else:
            # All ranks are on this host, so nothing needs to listen beyond loopback.
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            self._store = distributed.FileStore(str(rendezvous), size)  # type: ignore[attr-defined]
            self._store.set_timeout(GROUP_TIMEOUT)
        self._votes_held = 0
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=self._store,
            rank=rank,
            world_size=size,
            timeout=GROUP_TIMEOUT,
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        distributed.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths] if self.rank == 0 else None
        distributed.gather(padded, parts, dst=0)
        if parts is None:
            return None
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, ids: Tensor) -> Tensor:
        distributed.broadcast(ids, src=0)
        return ids

    def ranks_where(self, condition: bool, timeout: timedelta = GROUP_TIMEOUT) -> list[int]:
        # Not a collective: after an error on one rank, it could be paired with a peer's forward pass.
        self._votes_held += 1
        self._store.set(f"vote {self._votes_held} {self.rank}", "yes" if condition else "no")
        keys = [f"vote {self._votes_held} {rank}" for rank in range(self.size)]
        try:
            self._store.wait(keys, timeout)
        except RuntimeError as error:
            raise TimeoutError from error
        return [rank for rank, key in enumerate(keys) if self._store.get(key) == b"yes"]

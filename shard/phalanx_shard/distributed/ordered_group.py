"""The process group of GPUs that are batch-invariant: its all-reduce adds in rank order.

NCCL's own adds in an order that depends on the message's size and an element's place in it. Here NCCL only moves data,
by collectives that a CUDA graph can hold, and each element is added up on one GPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from phalanx_shard.distributed.process_group import TorchProcessGroup
from phalanx_shard.distributed.rendezvous import Rendezvous

# Up to this many bytes from all ranks, a second collective's latency would cost more than its smaller traffic saves.
MOST_GATHERED_BYTES = 2 << 20
_MULTIPLE = 16  # of every length that is added, so that one compiled kernel serves all


class OrderedProcessGroup(TorchProcessGroup):
    def __init__(
        self, rank: int, size: int, rendezvous: Rendezvous, device: torch.device, add: Callable[[Tensor], Tensor]
    ) -> None:
        """`add` sums the rows of a matrix from first to last."""
        super().__init__(rank, size, rendezvous, device)
        self._add = add

    def all_reduce(self, x: Tensor) -> Tensor:
        """Every rank adds up all of a small tensor, or a slice of a large one. The bits are the same either way."""
        if x.nbytes * self.size <= MOST_GATHERED_BYTES:
            total = self._add(self._all_gather(_flat(x, _MULTIPLE)).view(self.size, -1))
        else:
            outgoing = _flat(x, _MULTIPLE * self.size)
            incoming = torch.empty_like(outgoing)
            distributed.all_to_all_single(incoming, outgoing)
            total = self._all_gather(self._add(incoming.view(self.size, -1)))
        return total[: x.numel()].view(x.shape)

    def _all_gather(self, own: Tensor) -> Tensor:
        gathered = own.new_empty(self.size * own.numel())
        _all_gather_single(gathered, own)
        return gathered


# torch 2.13 deprecates the name that earlier releases have.
_all_gather_single = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


def _flat(x: Tensor, multiple: int) -> Tensor:
    flat, missing = x.contiguous().view(-1), -x.numel() % multiple
    return pad(flat, (0, missing)) if missing else flat

"""The process group of CPU ranks on several hosts, over gloo.

Its collectives are built from point-to-point sends, since gloo's all-reduce adds in an order that depends on the
size of the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed

from phalanx_shard.distributed.process_group import GROUP_TIMEOUT, ProcessGroup
from phalanx_shard.distributed.rendezvous import TcpRendezvous

# Applies a function to a batch's rows: at once or, in a recorded forward pass, whenever that is replayed.
Apply = Callable[[Callable[[Tensor], None], Tensor], None]


class GlooProcessGroup(ProcessGroup):
    def __init__(
        self, rank: int, size: int, rendezvous: TcpRendezvous, apply: Apply = lambda function, x: function(x)
    ) -> None:
        super().__init__(rank, size)
        self._apply = apply
        self._peers = [peer for peer in range(size) if peer != rank]
        # Private, since torch's public options name an interface, but not which of its addresses to listen on.
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=rendezvous.own_host)], GROUP_TIMEOUT
        self._store = rendezvous.open_store(GROUP_TIMEOUT)
        self._gloo = gloo(self._store, rank, size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._apply(self._add_up, x)
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        if self.rank > 0:
            self._exchange({0: x.contiguous()}, {})
            return None
        parts = {peer: x.new_empty(len(x), widths[peer]) for peer in self._peers}
        self._exchange({}, parts)
        return torch.cat([x, *parts.values()], dim=1)

    def broadcast(self, ids: Tensor) -> Tensor:
        if self.rank > 0:
            self._exchange({}, {0: ids})
        else:
            self._exchange(dict.fromkeys(self._peers, ids), {})
        return ids

    def _add_up(self, x: Tensor) -> None:
        own = x.contiguous()
        parts = {peer: torch.empty_like(own) for peer in self._peers}
        self._exchange(dict.fromkeys(self._peers, own), parts)
        x.copy_(reduce(torch.add, (parts.get(rank, own) for rank in range(self.size))))

    def _exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        transfers = [self._gloo.recv([tensor], peer, 0) for peer, tensor in incoming.items()]
        transfers += [self._gloo.send([tensor], peer, 0) for peer, tensor in outgoing.items()]
        for transfer in transfers:
            transfer.wait()

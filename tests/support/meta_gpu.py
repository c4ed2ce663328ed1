"""A GPU shard on the meta device, which has shapes and no numbers. All its Python runs, and no kernel does."""

import torch

from phalanx_shard.execution import warm_up
from phalanx_shard.loader import loading
from tests.support.pretend_gpu import PretendGpu


class MetaGpu(PretendGpu):
    device = torch.device("meta")
    total_bytes = 80 << 30

    def capture(self, runs):
        """As with a graph, a replay runs none of the Python that was captured."""
        return [lambda result=run(): result for run in runs]  # noqa: B008


def install(patch=setattr):
    """Every result that is read back is zero, so the self-check is left out. Triton is the caller's to stub."""
    move = torch.Tensor.to

    def move_or_invent(tensor, *arguments, **options):
        if tensor.is_meta and arguments == ("cpu",):
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        return move(tensor, *arguments, **options)

    patch(torch.Tensor, "to", move_or_invent)
    patch(loading, "Gpu", MetaGpu)
    patch(loading, "check_kernels", lambda *_: None)
    patch(loading.invariance, "check", lambda *_: None)
    patch(warm_up, "check_replay", lambda *_: None)

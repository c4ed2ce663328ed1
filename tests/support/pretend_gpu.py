"""A CPU in the place of `phalanx_shard.platform.gpu.Gpu`, so that all the code around CUDA's own calls runs."""

from functools import partial

import torch


class PretendGpu:
    device = torch.device("cpu")
    total_bytes = 2 << 30
    taken_bytes = 0

    def __init__(self, rank, memory_fraction):
        self.allowed_bytes = int(memory_fraction * self.total_bytes)

    def used_bytes(self):
        return self.taken_bytes

    def capture(self, runs):
        """As with a graph, a replay gets no arguments, and its result is always in the same place."""
        return [partial(lambda run, result: result.copy_(run()), run, run().clone()) for run in runs]

    def claim_thread(self):
        pass

    release_unused = synchronize = claim_thread

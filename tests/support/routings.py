"""MoE routers of every kind, with their numbers of experts."""

from dataclasses import replace

import torch

from phalanx_shard.kernels.interface import ExpertRouting

_BIAS = torch.arange(36).mul(7).remainder(11).div(61).sqrt()
ROUTINGS = {
    "one expert": (1, ExpertRouting(1, normalize=True)),
    "all experts": (5, ExpertRouting(5, normalize=True, scales=torch.arange(5.0))),
    "softmax": (37, ExpertRouting(3, normalize=False)),
    "sigmoid": (36, ExpertRouting(3, normalize=False, sigmoid_bias=_BIAS)),
    "groups": (36, ExpertRouting(7, True, torch.full((36,), 2.5), _BIAS - 2, num_groups=6, kept_groups=2)),
}


def on_device(routing, device):
    tensors = {name: getattr(routing, name) for name in ("scales", "sigmoid_bias")}
    return replace(routing, **{name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None})

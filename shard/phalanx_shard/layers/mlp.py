"""The MLP (feed-forward layer), gated or not, tensor parallel along its intermediate size."""

from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import Activation
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection, RowParallelLinear
from phalanx_shard.loader.weight_loader import WeightLoader

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "tanh": Activation.TANH,
    "clamped_swiglu": Activation.CLAMPED_SWIGLU,
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise FatalError(f"the activation {name!r} is not supported; Phalanx has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class Mlp:
    def __init__(
        self, loader: WeightLoader, activation: str, *, up: Projection, down: Projection, gate: Projection | None = None
    ) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self.activation, self.gated = activation_named(activation), gate is not None
        inner = loader.group.share_width(down.in_features)
        self.up = ColumnParallelLinear(loader, *(whole.part(inner) for whole in (gate, up) if whole is not None))
        self.down = RowParallelLinear(loader, down, inner)
        self.up_width = self.up.out_features

    @property
    def linears(self) -> list[Linear]:
        return [self.up, self.down]

    def own_part(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the result."""
        return self.down.own_part(self._kernels.activate(self.up(x, batch), self.activation, self.gated), batch)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._group.all_reduce(self.own_part(x, batch))

"""`phalanx shard`, except that its tuned activation is a little off."""

from phalanx_launcher.commands.cli import main
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.interface import Activation

right = CpuKernels.activate
CpuKernels.activate = lambda kernels, x, activation, gated: right(kernels, x, Activation.GELU, gated)
main()

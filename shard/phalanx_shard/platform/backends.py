"""Chooses a rank's kernel backend, process group and compute dtype, from its device and its settings."""

import logging

import torch

from phalanx.internal.errors import FatalError
from phalanx_shard.distributed.gloo_group import GlooProcessGroup
from phalanx_shard.distributed.ordered_group import OrderedProcessGroup
from phalanx_shard.distributed.process_group import ProcessGroup, TorchProcessGroup
from phalanx_shard.distributed.rendezvous import Rendezvous, TcpRendezvous
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.gpu import Gpu
from phalanx_shard.platform.resources import Cores, Resources

logger = logging.getLogger(__name__)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def activation_dtype_of(options: ShardOptions, weight_dtype: torch.dtype) -> torch.dtype:
    return weight_dtype if options.device == "cuda" else torch.float32


def cache_dtype_of(options: ShardOptions, weight_dtype: torch.dtype, compute_dtype: torch.dtype) -> torch.dtype:
    """A CPU computes in float32, but a cache that is wider than the weights gains nothing in perplexity."""
    if options.kv_cache_dtype.startswith("fp8"):
        return torch.int8
    wants_precision = options.compute_dtype == "float32" or options.kernels == "reference"
    is_wasteful = compute_dtype.itemsize > weight_dtype.itemsize and not wants_precision
    automatic = torch.float16 if is_wasteful else compute_dtype
    return automatic if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype)


class Platform:
    """Makes the process group once: ranks need it to agree on tuned or reference kernels, and it serves both."""

    def __init__(
        self, options: ShardOptions, rendezvous: Rendezvous, gpu: Gpu | None, weight_dtype: torch.dtype
    ) -> None:
        self.device = torch.device("cpu") if gpu is None else gpu.device
        self.cores = Resources().cores(options.slot, options.num_slots, options.shard_threads)
        self.group = ProcessGroup()
        self._options, self._weight_dtype = options, weight_dtype
        self._activation_dtype = activation_dtype_of(options, weight_dtype)
        self.compute_dtype = self._activation_dtype
        self._cpu_kernels: Kernels | None = None
        if options.kv_cache_dtype.startswith("fp8") and options.rank == 0:
            logger.warning(
                f"--kv-cache-dtype {options.kv_cache_dtype} gives the int8 cache, with a scale for each token and "
                "head. There is no FP8 cache, and a checkpoint's own cache scales are not used"
            )
        if gpu is None and options.kernels != "reference":
            self._open_tuned_cpu(rendezvous, weight_dtype)
            return
        if options.compute_dtype not in ("auto", name_of(self.compute_dtype)):
            raise FatalError(f"the kernels compute in {name_of(self.compute_dtype)} here, not {options.compute_dtype}")
        self._give_cores_to_torch()
        if gpu is None and isinstance(rendezvous, TcpRendezvous):
            self.group = GlooProcessGroup(options.rank, options.num_shard, rendezvous)
        elif options.batch_invariant and options.num_shard > 2:  # two numbers have the same sum in either order
            self.group = OrderedProcessGroup(options.rank, options.num_shard, rendezvous, self.device, _add_on_gpu)
        elif options.num_shard > 1:
            self.group = TorchProcessGroup(options.rank, options.num_shard, rendezvous, self.device)

    @property
    def cache_dtype(self) -> torch.dtype:
        return cache_dtype_of(self._options, self._weight_dtype, self.compute_dtype)

    def tuned_kernels(self) -> Kernels:
        if self._cpu_kernels is not None:
            return self._cpu_kernels
        from phalanx_shard.kernels.cuda.backend import CudaKernels  # only a CUDA build of torch brings Triton

        return CudaKernels(self.device, self._activation_dtype, self._options.batch_invariant)

    def switch_to_reference(self) -> Kernels:
        self.compute_dtype = self._activation_dtype
        self._give_cores_to_torch()
        return ReferenceKernels(self.device, self._activation_dtype)

    def _give_cores_to_torch(self) -> None:
        torch.set_num_threads(self.cores.count)
        self.cores = Cores(self.cores.count)  # torch's own threads would inherit the one core of a pinned thread
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every key length, which is every step

    def _open_tuned_cpu(self, rendezvous: Rendezvous, weight_dtype: torch.dtype) -> None:
        # Imported here so that the other backends do not pay for loading LLVM.
        from phalanx_shard.kernels.cpu.backend import CpuKernels
        from phalanx_shard.kernels.cpu.collectives import SharedMemoryProcessGroup

        options = self._options
        torch.set_num_threads(1)  # its OpenMP threads would spin on the cores that ours need
        self.compute_dtype = _cpu_compute_dtype(options, weight_dtype)
        self._cpu_kernels = kernels = CpuKernels(
            self.cores, self.compute_dtype == torch.bfloat16, integer_products=options.compute_dtype == "auto"
        )
        if isinstance(rendezvous, TcpRendezvous):
            self.group = GlooProcessGroup(options.rank, options.num_shard, rendezvous, kernels.pool.apply)
        elif options.num_shard > 1:
            self.group = SharedMemoryProcessGroup(options.rank, options.num_shard, rendezvous, kernels)


def _add_on_gpu(parts: torch.Tensor) -> torch.Tensor:
    from phalanx_shard.kernels.cuda.rowwise import add_in_order  # not before the self-check has found that Triton works

    return add_in_order(parts)


def _cpu_compute_dtype(options: ShardOptions, weight_dtype: torch.dtype) -> torch.dtype:
    from phalanx_shard.kernels.cpu import pairs

    if options.compute_dtype == "bfloat16" and not (pairs.AVAILABLE and weight_dtype == torch.bfloat16):
        raise FatalError("--compute-dtype bfloat16 needs bfloat16 weights and a processor with AVX-512 BF16")
    if options.compute_dtype != "auto":
        return torch.bfloat16 if options.compute_dtype == "bfloat16" else torch.float32
    # Whoever asks for a wider cache is after precision.
    suits = pairs.IS_FASTER and weight_dtype == torch.bfloat16 and not options.kv_cache_dtype.startswith("float")
    return torch.bfloat16 if suits else torch.float32

"""Putting a rank together: device, kernels, group, weights and cache."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import (
    PROTOCOL_VERSION,
    RESERVED_BLOCKS,
    TOKENS_PER_BLOCK,
    blocks_for,
    socket_address,
)
from phalanx_shard.checkpoint import Checkpoint
from phalanx_shard.config import ModelConfig
from phalanx_shard.group import Group, TorchGroup
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.rank import Rank
from phalanx_shard.options import ShardOptions
from phalanx_shard.resources import Cores, Resources
from phalanx_shard.runner import Runner

# The share of free memory that the cache may take. A host has other tenants; a GPU needs room for activations.
_CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}


@dataclass(frozen=True)
class LoadedShard:
    runner: Runner
    model: Decoder
    info: pb.ShardInfo
    device: torch.device
    cores: Cores

    def claim_thread(self) -> None:
        """Prepare the calling thread to run steps."""
        self.cores.pin(0)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def load(options: ShardOptions, meeting_path: Path) -> LoadedShard:
    config = ModelConfig(options.model_path)
    device = _choose_device(options)
    cores = Resources().cores(options.rank, options.num_shard, options.shard_threads)

    with Checkpoint(options.model_path) as checkpoint:
        dtype = checkpoint.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
        if device.type == "cpu" and options.kernels != "reference":
            compute_dtype = _cpu_compute_dtype(options, dtype)
            kernels, group = _tuned_cpu_backend(options, meeting_path, cores, compute_dtype)
        else:
            kernels, group = _reference_backend(options, meeting_path, cores, device, dtype)
            compute_dtype = kernels.dtype
            cores = Cores(cores.count)  # torch's own threads would inherit the one core of a pinned thread
        family = importlib.import_module(f"phalanx_shard.models.{config.family.module}")
        model: Decoder = family.build(Rank(config, checkpoint, kernels, group, dtype, options.quantize == "int8"))

    cache_dtype = compute_dtype if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype)
    num_blocks = _count_blocks(options, device, block_bytes=model.allocate_cache(1, cache_dtype))
    model.allocate_cache(num_blocks, cache_dtype)
    info = pb.ShardInfo(
        protocol_version=PROTOCOL_VERSION,
        rank=options.rank,
        peer_addresses=[socket_address(options.socket_path(rank)) for rank in range(options.num_shard)],
        capabilities=["prompt_logprobs", "grammars", "drafts"],
        num_blocks=num_blocks,
        tokens_per_block=TOKENS_PER_BLOCK,
        context_tokens=config.context_tokens,
        vocab_size=config.vocab_size,
        model_path=str(options.model_path.absolute()),
        model_id=options.model_id,
        revision=options.revision,
        architecture=config.architecture,
        device=device.type,
        dtype=options.quantize or _name(dtype),
        kv_cache_dtype=_name(cache_dtype),
        compute_dtype=_name(compute_dtype),
        kernels=kernels.name,
    )
    return LoadedShard(Runner(model, kernels, group), model, info, device, cores)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_device(options: ShardOptions) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if options.rank >= torch.cuda.device_count():
        raise FatalError(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, and rank {options.rank} needs its own. "
            "Install a CUDA build of torch that suits the driver, or use --device cpu"
        )
    torch.cuda.set_device(options.rank)
    return torch.device("cuda", options.rank)


def _cpu_compute_dtype(options: ShardOptions, weight_dtype: torch.dtype) -> torch.dtype:
    from phalanx_shard.kernels.cpu import pairs

    if options.compute_dtype == "bfloat16" and not (pairs.AVAILABLE and weight_dtype == torch.bfloat16):
        raise FatalError("--compute-dtype bfloat16 needs bfloat16 weights and a processor with AVX-512 BF16")
    if options.compute_dtype != "auto":
        return torch.bfloat16 if options.compute_dtype == "bfloat16" else torch.float32
    # Whoever asks for a wider cache is after precision.
    suits = pairs.IS_FASTER and weight_dtype == torch.bfloat16 and options.kv_cache_dtype == "auto"
    return torch.bfloat16 if suits else torch.float32


def _tuned_cpu_backend(
    options: ShardOptions, meeting_path: Path, cores: Cores, compute_dtype: torch.dtype
) -> tuple[Kernels, Group]:
    # Imported here so that the other back ends do not pay for loading LLVM.
    from phalanx_shard.kernels.cpu.backend import CpuKernels
    from phalanx_shard.kernels.cpu.collectives import SharedMemoryGroup

    torch.set_num_threads(1)  # its OpenMP threads would spin on the cores that ours need
    kernels = CpuKernels(cores, bfloat16_products=compute_dtype == torch.bfloat16)
    if options.num_shard == 1:
        return kernels, Group()
    return kernels, SharedMemoryGroup(options.rank, options.num_shard, meeting_path, kernels)


def _reference_backend(
    options: ShardOptions, meeting_path: Path, cores: Cores, device: torch.device, dtype: torch.dtype
) -> tuple[Kernels, Group]:
    torch.set_num_threads(cores.count)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every key length, which is every step
    kernels = ReferenceKernels(device, dtype if device.type == "cuda" else torch.float32)
    if options.compute_dtype not in ("auto", _name(kernels.dtype)):
        raise FatalError(f"the reference kernels compute in {_name(kernels.dtype)} here, not {options.compute_dtype}")
    if options.num_shard == 1:
        return kernels, Group()
    return kernels, TorchGroup(options.rank, options.num_shard, meeting_path, device)


def _count_blocks(options: ShardOptions, device: torch.device, block_bytes: int) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        free_bytes -= int((1 - options.cuda_memory_fraction) * total_bytes)
    else:
        free_bytes = Resources().free_bytes() // options.num_shard
    if options.max_batch_total_tokens is None:
        num_blocks = max(int(free_bytes * _CACHE_SHARE[device.type]) // block_bytes, RESERVED_BLOCKS + 1)
    else:
        num_blocks = RESERVED_BLOCKS + blocks_for(options.max_batch_total_tokens)
    if num_blocks * block_bytes > free_bytes:
        raise FatalError(
            f"a KV cache of {(num_blocks - RESERVED_BLOCKS) * TOKENS_PER_BLOCK} tokens needs "
            f"{num_blocks * block_bytes:,} bytes, and {free_bytes:,} are free; lower --max-batch-total-tokens"
        )
    return num_blocks

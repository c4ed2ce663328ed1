"""What one shard is told to be. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ShardOptions:
    """See the launcher's settings of the same names."""

    model_path: Path
    model_id: str
    revision: str
    rank: int
    num_shard: int
    shard_uds_path: Path
    device: str
    kernels: str
    dtype: str
    quantize: str | None
    compute_dtype: str
    kv_cache_dtype: str
    shard_threads: int | None
    cuda_memory_fraction: float
    max_batch_total_tokens: int | None

    def socket_path(self, rank: int) -> Path:
        return Path(f"{self.shard_uds_path}-{rank}")

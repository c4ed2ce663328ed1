"""What the router is told to be."""

from dataclasses import dataclass
from pathlib import Path

from phalanx.internal.errors import FatalError


@dataclass(frozen=True)
class RouterOptions:
    """See the launcher's settings of the same names."""

    tokenizer_path: Path | None
    tokenizer_config_path: Path | None
    chat_template: Path | None
    ignore_generation_config: bool
    served_model_name: str | None
    hostname: str
    port: int
    dialect: str
    cors_allow_origin: list[str]
    grpc_port: int
    grpc_gzip: bool
    prometheus_port: int | None
    api_key: list[str]  # those of --api-key-file included
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    ssl_dir: Path | None
    payload_limit: int
    validation_workers: int
    max_concurrent_requests: int
    max_queued_tokens: int
    max_queue_time: float
    max_best_of: int
    max_client_batch_size: int
    disable_grammar_support: bool
    max_stop_sequences: int
    max_top_n_tokens: int
    max_input_length: int | None
    max_total_tokens: int | None
    max_batch_size: int
    max_batch_prefill_tokens: int | None
    max_batch_total_tokens: int | None
    max_waiting_tokens: int
    prefix_cache_tokens: int | None
    speculate: int
    run_ahead: str
    replica_routing: str
    watermark_gamma: float
    watermark_delta: float
    liveness_interval: float
    step_timeout: float
    recovery_timeout: float
    graceful_termination_timeout: float
    model_path: Path | None = None  # the launcher's copy; without one, the shards say where theirs is
    shard_secret: str = ""


def model_names(options: RouterOptions, model_id: str, adapters: list[str]) -> list[str]:
    """Replies use the first. Raises FatalError if one is an adapter's too, since OpenAI's `model` takes both."""
    names = [*(name.strip() for name in (options.served_model_name or "").split(",") if name.strip()), model_id]
    if taken := [name for name in adapters if name in names]:
        raise FatalError(f"--lora-adapters: {taken[0]} is already a name of the model")
    return names

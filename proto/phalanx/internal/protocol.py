"""The parts of the shard protocol that are not messages."""

from pathlib import Path
from urllib.parse import quote

PROTOCOL_VERSION = 1

TOKENS_PER_BLOCK = 32

# Padding rows write to the null block, and the liveness probe has two blocks of its own.
NULL_BLOCK = 0
PROBE_BLOCKS = (1, 2)
RESERVED_BLOCKS = 3
PROBE_ADMISSION = 0

# On a CPU a step's length is felt by every running stream; a GPU needs many tokens to be busy.
DEFAULT_PREFILL_TOKENS = {"cpu": 96, "cuda": 8192}

# Both ends are ours, and a step that admits long prompts passes gRPC's default of 4 MiB.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Peers start at the same time, so the first attempts to connect usually fail.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // TOKENS_PER_BLOCK)


def socket_address(path: Path) -> str:
    return f"unix://{quote(str(path.absolute()))}"

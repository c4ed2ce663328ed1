"""The shard protocol's constants and helpers: its version, KV cache block size, gRPC options and addresses."""

from pathlib import Path
from urllib.parse import quote, urlsplit

PROTOCOL_VERSION = 4
GRAMMAR_FAULT = "the grammar "  # begins those of StepResult.errors that are the request's own doing

TOKENS_PER_BLOCK = 32
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # as Pillow names them; of an animation, the first frame

# Padding rows write to the null block, and the liveness probe has two blocks of its own, in every cache group.
NULL_BLOCK = 0
PROBE_BLOCKS = (1, 2)
RESERVED_BLOCKS = 3
PROBE_ADMISSION = 0

# On a CPU a step's length is felt by every running stream; a GPU needs many tokens to be busy.
DEFAULT_PREFILL_TOKENS = {"cpu": 96, "cuda": 8192}
# A model that only pools has no streams.
WHOLE_TEXT_PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}

# Both ends are ours, and a step that admits long prompts passes gRPC's default of 4 MiB.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Peers start at the same time, so the first attempts to connect usually fail.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)
_TCP_OPTIONS = (
    # A host that has lost its power or its network closes no connection. gRPC's own threads answer these pings,
    # however busy the shard is.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for downloads would see the secret
    ("grpc.so_reuseport", 0),
)

SECRET_HEADER = "phalanx-secret"


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // TOKENS_PER_BLOCK)


def socket_address(path: Path) -> str:
    return f"unix://{quote(str(path.absolute()))}"


def channel_options(address: str) -> tuple[tuple[str, int], ...]:
    """For either end of a connection to the shard at this address."""
    return CHANNEL_OPTIONS if address.startswith("unix:") else CHANNEL_OPTIONS + _TCP_OPTIONS


def credentials(secret: str) -> tuple[tuple[str, str], ...]:
    """The metadata of every call to a shard. One on a Unix socket has no secret, since the socket is private."""
    return ((SECRET_HEADER, secret),) if secret else ()


def host_of(address: str) -> str:
    return urlsplit(f"//{address}").hostname or ""

"""KV cache capacity: how much of a replica's the router uses, and the scheduler that allocates it."""

from phalanx.internal.protocol import DEFAULT_PREFILL_TOKENS, RESERVED_BLOCKS, blocks_for
from phalanx_router.options import LanguageModelOptions
from phalanx_router.replicas.shard_client import ShardClient
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.scheduler import Policy, Scheduler

# Shards size their cache from free memory, and after a restart it still has to hold the longest request.
_SURE_CACHE_SHARE = 0.9


def cache_tokens(shards: ShardClient, options: LanguageModelOptions) -> int:
    room = (shards.num_blocks - RESERVED_BLOCKS) * shards.info.tokens_per_block
    return min(room, options.max_batch_total_tokens or room)


def sure_cache_tokens(shards: ShardClient, options: LanguageModelOptions) -> int:
    is_chosen = options.max_batch_total_tokens is not None or options.max_total_tokens is not None
    return int(cache_tokens(shards, options) * (1 if is_chosen else _SURE_CACHE_SHARE))


def usable_blocks(shards: ShardClient, options: LanguageModelOptions) -> range:
    return range(RESERVED_BLOCKS, RESERVED_BLOCKS + blocks_for(cache_tokens(shards, options)))


def new_scheduler(shards: ShardClient, options: LanguageModelOptions) -> Scheduler:
    blocks = usable_blocks(shards, options)
    idle_blocks = shards.info.max_idle_blocks or len(blocks)
    if options.prefix_cache_tokens is not None:
        idle_blocks = blocks_for(options.prefix_cache_tokens)
    pool = BlockPool(blocks, idle_blocks)
    policy = Policy(
        tokens_per_block=shards.info.tokens_per_block,
        max_batch_size=options.max_batch_size,
        max_prefill_tokens=options.max_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS[shards.info.device],
        max_waiting_steps=options.max_waiting_tokens,
        prefix_cache=idle_blocks > 0,
    )
    return Scheduler(pool, policy)

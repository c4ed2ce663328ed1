"""KV cache capacity: how much of a replica's the router uses, and the scheduler that allocates it."""

from phalanx.internal.cache_groups import count_attention, longest_sequence
from phalanx.internal.protocol import DEFAULT_PREFILL_TOKENS, RESERVED_BLOCKS, WHOLE_TEXT_PREFILL_TOKENS, blocks_for
from phalanx_router.options import LanguageModelOptions
from phalanx_router.replicas.shard_client import ShardClient
from phalanx_router.scheduling.block_tables import BlockTables
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.scheduler import Policy, Scheduler

# Shards size their cache from free memory, and after a restart it still has to hold the longest request.
_SURE_CACHE_SHARE = 0.9


def cache_tokens(shards: ShardClient, options: LanguageModelOptions) -> int:
    """How many tokens fit if no window gives any back."""
    room = (shards.num_blocks - RESERVED_BLOCKS) * shards.info.tokens_per_block
    return min(room, options.max_batch_total_tokens or room)


def longest_tokens(shards: ShardClient, options: LanguageModelOptions, share: float = 1) -> int:
    """The longest sequence that this share of the cache can run."""
    info, tokens = shards.info, int(cache_tokens(shards, options) * share)
    step_tokens = _prefill_tokens(shards, options) + info.image_layout.square.tokens
    step_tokens += info.context_tokens * bool(info.pooled_width)
    sizes = blocks_for(tokens), step_tokens, info.tokens_per_block, info.context_tokens
    longest = longest_sequence(shards.cache_groups, *sizes)
    return min(longest, options.max_batch_total_tokens or longest)


def sure_longest_tokens(shards: ShardClient, options: LanguageModelOptions) -> int:
    is_chosen = options.max_batch_total_tokens is not None or options.max_total_tokens is not None
    return longest_tokens(shards, options, 1 if is_chosen else _SURE_CACHE_SHARE)


def new_tables(shards: ShardClient, options: LanguageModelOptions) -> BlockTables:
    info, groups = shards.info, shards.cache_groups
    shares, columns = count_attention(groups), blocks_for(cache_tokens(shards, options))
    blocks = range(RESERVED_BLOCKS * shares, (RESERVED_BLOCKS + columns) * shares)
    states = range(RESERVED_BLOCKS, shards.num_states)
    idle_columns = info.max_idle_blocks or columns
    if options.prefix_cache_tokens is not None:
        idle_columns = blocks_for(options.prefix_cache_tokens)
    state_pool = BlockPool(states, min(info.max_idle_states or len(states), idle_columns)) if states else None
    return BlockTables(info.tokens_per_block, BlockPool(blocks, idle_columns * shares), groups, state_pool)


def new_scheduler(shards: ShardClient, options: LanguageModelOptions) -> Scheduler:
    policy = Policy(
        max_batch_size=options.max_batch_size,
        max_prefill_tokens=_prefill_tokens(shards, options),
        max_waiting_steps=options.max_waiting_tokens,
        prefix_cache=options.prefix_cache_tokens != 0 and not shards.info.has_encoder,
    )
    return Scheduler(new_tables(shards, options), policy)


def _prefill_tokens(shards: ShardClient, options: LanguageModelOptions) -> int:
    defaults = WHOLE_TEXT_PREFILL_TOKENS if shards.info.only_pools else DEFAULT_PREFILL_TOKENS
    return options.max_batch_prefill_tokens or defaults[shards.info.device]

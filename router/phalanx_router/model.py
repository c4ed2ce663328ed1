"""A served model: its tokenizer, its limits and its engine, put together from what the shards report."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import DEFAULT_PREFILL_TOKENS, RESERVED_BLOCKS, blocks_for
from phalanx_router import metrics
from phalanx_router.door import Door
from phalanx_router.engine import Engine
from phalanx_router.grammar_checker import GrammarChecker
from phalanx_router.keys import Keys
from phalanx_router.limits import check_step_limits, resolve_limits
from phalanx_router.liveness import Liveness
from phalanx_router.model_card import pipeline_tag
from phalanx_router.options import RouterOptions, model_names
from phalanx_router.pacer import Pacer
from phalanx_router.recovery import Recovery
from phalanx_router.requests import GenerateRequest, Prompt
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.shards import ShardGroup
from phalanx_router.supervision import Supervision
from phalanx_router.text.generation_defaults import GenerationDefaults
from phalanx_router.text.tokenizer import Tokenizer
from phalanx_router.text.validation import Validator, ValidChoice

Result = TypeVar("Result")

# Shards size their cache from free memory, and after a restart it still has to hold the longest request.
_SURE_CACHE_SHARE = 0.9
_TOKENIZING_CALLER = -1  # all calls that only tokenize have one share of the seats between them


@dataclass(frozen=True)
class ModelInfo:
    """generation.proto's InfoResponse describes these."""

    model: str
    model_id: str
    revision: str
    architecture: str
    device: str
    dtype: str
    kv_cache_dtype: str
    compute_dtype: str
    kernels: str
    cuda_graphs: list[int]
    fallbacks: list[str]
    adapters: list[str]
    num_shards: int
    vocab_size: int
    has_chat_template: bool
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_logprobs: int


class Model:
    def __init__(
        self, shards: ShardGroup, tokenizer: Tokenizer, options: RouterOptions, supervision: Supervision
    ) -> None:
        shard = shards.info
        _check_shards(shard, options)
        scheduler = _new_scheduler(shards, options)
        cache_tokens = _cache_tokens(shards, options)
        is_chosen = options.max_batch_total_tokens is not None or options.max_total_tokens is not None
        sure_tokens = cache_tokens if is_chosen else int(cache_tokens * _SURE_CACHE_SHARE)
        limits = resolve_limits(options, shard.context_tokens, sure_tokens)
        self._shards = shards
        self.tokenizer = tokenizer
        self.options = options
        self.pacer = Pacer()
        self._adapters = list(shard.adapters)
        adapter_names = [adapter.name for adapter in shard.adapters]
        self.names = model_names(options, shard.model_id, adapter_names)
        self.pipeline_tag = pipeline_tag(Path(shard.model_path))
        self.info = ModelInfo(
            model=self.names[0],
            model_id=shard.model_id,
            revision=shard.revision,
            architecture=shard.architecture,
            device=shard.device,
            dtype=shard.dtype,
            kv_cache_dtype=shard.kv_cache_dtype,
            compute_dtype=shard.compute_dtype,
            kernels=shard.kernels,
            cuda_graphs=list(shard.cuda_graphs),
            fallbacks=list(shard.fallbacks),
            adapters=adapter_names,
            num_shards=shards.size,
            vocab_size=min(shard.vocab_size, tokenizer.vocab_size),
            has_chat_template=tokenizer.template is not None,
            max_input_tokens=limits.max_input_tokens,
            max_total_tokens=limits.max_total_tokens,
            max_batch_total_tokens=cache_tokens,
            max_concurrent_requests=options.max_concurrent_requests,
            max_best_of=options.max_best_of,
            max_stop_sequences=options.max_stop_sequences,
            max_top_logprobs=options.max_top_n_tokens,
        )
        liveness = Liveness(shards, self.info.vocab_size, options.liveness_interval)
        opening = pb.Open(
            vocab_size=self.info.vocab_size,
            tokenizer_path=None if options.disable_grammar_support else str(tokenizer.path.absolute()),
            eos_ids=sorted(tokenizer.eos_ids),
        )
        self.engine = Engine(shards, scheduler, liveness, opening, options.step_timeout, options.run_ahead)
        self._recovery = Recovery(shards, self.engine, supervision, options.recovery_timeout, self._adopt_new_shards)
        ignores = options.ignore_generation_config
        self.defaults = GenerationDefaults() if ignores else GenerationDefaults.read(Path(shard.model_path))
        self._validator = Validator(tokenizer, self.info.vocab_size, limits, options, self.info.adapters, self.defaults)
        self._workers = ThreadPoolExecutor(options.validation_workers, thread_name_prefix="validation")
        self._grammars = GrammarChecker(tokenizer, shards, options.validation_workers)
        self.keys = Keys(options.api_key)
        self.door = Door(scheduler.waiting, options, has_several_callers=len(self.keys) > 1)

    @staticmethod
    async def load(shards: ShardGroup, options: RouterOptions, supervision: Supervision) -> "Model":
        began = time.monotonic()
        await shards.connect()
        directory = Path(shards.info.model_path)
        tokenizer = await asyncio.to_thread(
            Tokenizer,
            options.tokenizer_path or directory,
            directory,
            options.tokenizer_config_path,
            options.chat_template,
        )
        model = Model(shards, tokenizer, options, supervision)
        await model._recovery.start()
        metrics.START_SECONDS.set(time.monotonic() - began)
        return model

    async def run(self) -> None:
        async with aclosing(self._grammars):
            await self._recovery.run()

    def _adopt_new_shards(self) -> None:
        """The probe shows whether they compute the same model."""
        shards, blocks = self._shards, _usable_blocks(self._shards, self.options)
        if len(blocks) < blocks_for(self.info.max_total_tokens):
            room = len(blocks) * shards.info.tokens_per_block
            raise FatalError(f"the new shards' cache holds {room} tokens, fewer than --max-total-tokens")
        if list(shards.info.adapters) != self._adapters:
            raise FatalError("the new shards have other adapters, or an adapter's files have changed")
        self.engine.scheduler.pool.reset(blocks)
        _check_shards(shards.info, self.options)
        self.info = replace(
            self.info,
            kernels=shards.info.kernels,
            compute_dtype=shards.info.compute_dtype,
            cuda_graphs=list(shards.info.cuda_graphs),
            fallbacks=list(shards.info.fallbacks),
            max_batch_total_tokens=_cache_tokens(shards, self.options),
        )

    async def is_ready(self) -> bool:
        return self.door.is_open and await self.engine.is_alive()

    async def validate(self, request: GenerateRequest) -> list[ValidChoice]:
        choices = await self._in_worker(lambda: self._validator.validate(request))
        if request.grammar is not None:
            await self._grammars.prepare(choices[0].sampling.grammar)
        return choices

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._in_seat(lambda: self._validator.tokenize(prompt))

    async def tokenize_with_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        return await self._in_seat(lambda: self._validator.tokenize_with_offsets(text))

    async def _in_seat(self, job: Callable[[], Result]) -> Result:
        self.door.take_seats(_TOKENIZING_CALLER, 1)
        try:
            return await self._in_worker(job)
        finally:
            self.door.return_seats(_TOKENIZING_CALLER, 1)

    async def _in_worker(self, job: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, job)


def _check_shards(shard: pb.ShardInfo, options: RouterOptions) -> None:
    check_step_limits(options, shard.sized_for)
    for part in ("kernels", "graphs"):
        metrics.FALLBACK.labels(part).set(part in shard.fallbacks)


def _cache_tokens(shards: ShardGroup, options: RouterOptions) -> int:
    room = (shards.num_blocks - RESERVED_BLOCKS) * shards.info.tokens_per_block
    return min(room, options.max_batch_total_tokens or room)


def _usable_blocks(shards: ShardGroup, options: RouterOptions) -> range:
    return range(RESERVED_BLOCKS, RESERVED_BLOCKS + blocks_for(_cache_tokens(shards, options)))


def _new_scheduler(shards: ShardGroup, options: RouterOptions) -> Scheduler:
    blocks = _usable_blocks(shards, options)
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
    scheduler = Scheduler(pool, policy)
    metrics.QUEUED_SEQUENCES.set_function(lambda: len(scheduler.waiting))
    metrics.MAX_RUNNING_SEQUENCES.set(options.max_batch_size)
    metrics.RUNNING_SEQUENCES.set_function(lambda: len(scheduler.running))
    metrics.CACHE_BLOCKS.labels("held").set_function(lambda: pool.num_held)
    metrics.CACHE_BLOCKS.labels("idle").set_function(lambda: pool.num_idle)
    metrics.CACHE_BLOCKS.labels("free").set_function(lambda: pool.num_available - pool.num_idle)
    return scheduler

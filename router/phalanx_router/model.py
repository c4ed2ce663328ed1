"""A served model: its tokenizer, its limits and its replicas, put together from what the shards report."""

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
from phalanx.internal.grammars import read_tokenizer
from phalanx.internal.protocol import DEFAULT_PREFILL_TOKENS, RESERVED_BLOCKS, blocks_for
from phalanx_router import metrics
from phalanx_router.door import Door
from phalanx_router.engine import Engine
from phalanx_router.grammar_checker import GrammarChecker
from phalanx_router.keys import Keys
from phalanx_router.limits import check_step_limits, resolve_limits
from phalanx_router.liveness import Liveness, Reference
from phalanx_router.model_card import pipeline_tag
from phalanx_router.options import RouterOptions, model_names
from phalanx_router.pacer import Pacer
from phalanx_router.replica import Replica, first_loaded
from phalanx_router.replicas import Replicas
from phalanx_router.requests import GenerateRequest, Prompt
from phalanx_router.scheduling.blocks import BlockPool
from phalanx_router.scheduling.scheduler import Policy, Scheduler
from phalanx_router.scheduling.suspects import Suspects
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
    num_replicas: int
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
        self, shards: ShardGroup, tokenizer: Tokenizer, options: RouterOptions, supervision: Supervision, began: float
    ) -> None:
        """`shards` are any one replica's. The others have to be like them."""
        shard = shards.info
        cache_tokens = _cache_tokens(shards, options)
        is_chosen = options.max_batch_total_tokens is not None or options.max_total_tokens is not None
        sure_tokens = cache_tokens if is_chosen else int(cache_tokens * _SURE_CACHE_SHARE)
        limits = resolve_limits(options, shard.context_tokens, sure_tokens)
        self._supervision, self._began = supervision, began
        self.tokenizer = tokenizer
        self.options = options
        self.pacer = Pacer()
        self._adapters = list(shard.adapters)
        adapter_names = [adapter.name for adapter in shard.adapters]
        self.names = model_names(options, shard.model_id, adapter_names)
        directory = _model_directory(shard, options)
        self.pipeline_tag = pipeline_tag(directory)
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
            num_replicas=len(supervision.groups),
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
        opening = pb.Open(
            vocab_size=self.info.vocab_size,
            tokenizer_json=None if options.disable_grammar_support else read_tokenizer(tokenizer.path),
            eos_ids=sorted(tokenizer.eos_ids),
        )
        reference, suspects = Reference(self.info.vocab_size, shard.context_tokens), Suspects()
        replicas = []
        for number in range(self.info.num_replicas):
            group, scheduler = ShardGroup(number, options.shard_secret), _new_scheduler(shards, options)
            liveness = Liveness(group, reference, options.liveness_interval)
            engine = Engine(group, scheduler, liveness, suspects, opening, options.step_timeout, options.run_ahead)
            replicas.append(Replica(engine, supervision, options.recovery_timeout, self._adopt_new_shards))
        self.replicas = Replicas(replicas, options)
        ignores = options.ignore_generation_config
        self.defaults = GenerationDefaults() if ignores else GenerationDefaults.read(directory)
        self._validator = Validator(tokenizer, self.info.vocab_size, limits, options, self.info.adapters, self.defaults)
        self._workers = ThreadPoolExecutor(options.validation_workers, thread_name_prefix="validation")
        self._grammars = GrammarChecker(tokenizer, self.replicas, options.validation_workers)
        self.keys = Keys(options.api_key)
        queues = [engine.scheduler.waiting for engine in self.replicas.engines]
        self.door = Door(queues, options, has_several_callers=len(self.keys) > 1)

    @staticmethod
    async def load(options: RouterOptions, supervision: Supervision) -> "Model":
        began = time.monotonic()
        shards = await first_loaded(supervision, options.shard_secret)
        directory = _model_directory(shards.info, options)
        tokenizer = await asyncio.to_thread(
            Tokenizer,
            options.tokenizer_path or directory,
            directory,
            options.tokenizer_config_path,
            options.chat_template,
        )
        return Model(shards, tokenizer, options, supervision, began)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """A first start waits for every replica. A router that follows a dead one serves as soon as it can."""

        def note_ready() -> None:
            metrics.START_SECONDS.set(time.monotonic() - self._began)
            on_ready()

        needed = self.info.num_replicas if self._supervision.is_first_start else 1
        async with aclosing(self._grammars):
            await self.replicas.run(needed, note_ready)

    def _adopt_new_shards(self, engine: Engine) -> None:
        """The probe shows whether they compute the same model."""
        shards, blocks = engine.shards, _usable_blocks(engine.shards, self.options)
        if len(blocks) < blocks_for(self.info.max_total_tokens):
            room = len(blocks) * shards.info.tokens_per_block
            raise FatalError(f"the shards' cache holds {room} tokens, fewer than --max-total-tokens")
        if shards.info.context_tokens < self.info.max_total_tokens:
            needed = f"the router's --max-total-tokens is {self.info.max_total_tokens}"
            raise FatalError(f"the shards' context is {shards.info.context_tokens} tokens, and {needed}")
        if shards.info.vocab_size < self.info.vocab_size:
            raise FatalError(f"the shards have {shards.info.model_id}, whose vocabulary is smaller than the model's")
        if list(shards.info.adapters) != self._adapters:
            raise FatalError("the new shards have other adapters, or an adapter's files have changed")
        check_step_limits(self.options, shards.info.sized_for)
        engine.scheduler.pool.reset(blocks)
        self.info = replace(
            self.info,
            kernels=shards.info.kernels,
            compute_dtype=shards.info.compute_dtype,
            cuda_graphs=list(shards.info.cuda_graphs),
            fallbacks=list(shards.info.fallbacks),
            max_batch_total_tokens=_cache_tokens(shards, self.options),
        )

    async def is_ready(self) -> bool:
        return self.door.is_open and await self.replicas.is_alive()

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


def _model_directory(shard: pb.ShardInfo, options: RouterOptions) -> Path:
    return options.model_path or Path(shard.model_path)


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
    return Scheduler(pool, policy)

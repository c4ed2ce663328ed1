"""A served model: its tokenizer, its limits and its replicas, put together from what the shards report."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.grammars import read_tokenizer
from phalanx.internal.protocol import blocks_for
from phalanx_router.engine.admission_control import AdmissionControl
from phalanx_router.engine.capacity import new_scheduler, sure_cache_tokens, usable_blocks
from phalanx_router.engine.engine import Engine
from phalanx_router.engine.limits import check_step_limits, resolve_limits
from phalanx_router.engine.model_card import pipeline_tag
from phalanx_router.engine.model_info import ModelInfo
from phalanx_router.engine.stream_throttle import StreamThrottle
from phalanx_router.engine.types import GenerationInput, Prompt
from phalanx_router.lifecycle.supervision import Supervision
from phalanx_router.options import RouterOptions, model_names
from phalanx_router.replicas.liveness import Liveness, ProbeReference
from phalanx_router.replicas.pool import ReplicaPool
from phalanx_router.replicas.replica import Replica, first_loaded
from phalanx_router.replicas.shard_client import ShardClient
from phalanx_router.scheduling.suspects import Suspects
from phalanx_router.serving.auth import ApiKeys
from phalanx_router.text.generation_defaults import GenerationDefaults
from phalanx_router.text.grammar_checker import GrammarChecker
from phalanx_router.text.tokenizer import Tokenizer
from phalanx_router.text.validation import ValidatedChoice, Validator

Result = TypeVar("Result")

_TOKENIZING_CALLER = -1  # all calls that only tokenize have one share of the permits between them


class LanguageModel:
    def __init__(
        self, shards: ShardClient, tokenizer: Tokenizer, options: RouterOptions, supervision: Supervision
    ) -> None:
        """`shards` are any one replica's. The others have to be like them."""
        shard = shards.info
        limits = resolve_limits(options, shard.context_tokens, sure_cache_tokens(shards, options))
        self._is_first_start = supervision.is_first_start
        self.tokenizer = tokenizer
        self.options = options
        self.throttle = StreamThrottle()
        self._adapters = list(shard.adapters)
        self.names = model_names(options, shard.model_id, [adapter.name for adapter in shard.adapters])
        directory = _model_directory(shard, options)
        self.pipeline_tag = pipeline_tag(directory)
        self.info = ModelInfo.of(self.names[0], shards, len(supervision.groups), tokenizer, limits, options)
        opening = pb.Open(
            vocab_size=self.info.vocab_size,
            tokenizer_json=None if options.disable_grammar_support else read_tokenizer(tokenizer.path),
            eos_ids=sorted(tokenizer.eos_ids),
        )
        reference, suspects = ProbeReference(self.info.vocab_size, shard.context_tokens), Suspects()
        replicas = []
        for number in range(self.info.num_replicas):
            group, scheduler = ShardClient(number, options.shard_secret), new_scheduler(shards, options)
            liveness = Liveness(group, reference, options.liveness_interval)
            engine = Engine(group, scheduler, liveness, suspects, opening, options.step_timeout, options.run_ahead)
            replicas.append(Replica(engine, supervision, options.recovery_timeout, self._adopt_new_shards))
        self.replicas = ReplicaPool(replicas, options)
        ignores = options.ignore_generation_config
        self.defaults = GenerationDefaults() if ignores else GenerationDefaults.read(directory)
        self._validator = Validator(tokenizer, self.info.vocab_size, limits, options, self.info.adapters, self.defaults)
        self._workers = ThreadPoolExecutor(options.validation_workers, thread_name_prefix="validation")
        self._grammars = GrammarChecker(tokenizer, self.replicas, options.validation_workers)
        self.keys = ApiKeys(options.api_key)
        queues = [engine.scheduler.waiting for engine in self.replicas.engines]
        self.admission = AdmissionControl(queues, options, has_several_callers=len(self.keys) > 1)

    @staticmethod
    async def load(options: RouterOptions, supervision: Supervision) -> "LanguageModel":
        shards = await first_loaded(supervision, options.shard_secret)
        directory = _model_directory(shards.info, options)
        tokenizer = await asyncio.to_thread(
            Tokenizer,
            options.tokenizer_path or directory,
            directory,
            options.tokenizer_config_path,
            options.chat_template,
        )
        return LanguageModel(shards, tokenizer, options, supervision)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """A first start waits for every replica. A router that follows a dead one serves as soon as it can."""
        needed = self.info.num_replicas if self._is_first_start else 1
        async with aclosing(self._grammars):
            await self.replicas.run(needed, on_ready)

    def _adopt_new_shards(self, engine: Engine) -> None:
        """The probe shows whether they compute the same model."""
        shards, blocks = engine.shards, usable_blocks(engine.shards, self.options)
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
        self.info = self.info.with_new_shards(shards, self.options)

    async def is_ready(self) -> bool:
        return self.admission.is_open and await self.replicas.is_alive()

    async def validate(self, request: GenerationInput) -> list[ValidatedChoice]:
        choices = await self._in_worker(lambda: self._validator.validate(request))
        if request.grammar is not None:
            await self._grammars.prepare(choices[0].sampling.grammar)
        return choices

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._with_permit(lambda: self._validator.tokenize(prompt))

    async def tokenize_with_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        return await self._with_permit(lambda: self._validator.tokenize_with_offsets(text))

    async def _with_permit(self, job: Callable[[], Result]) -> Result:
        self.admission.acquire(_TOKENIZING_CALLER, 1)
        try:
            return await self._in_worker(job)
        finally:
            self.admission.release(_TOKENIZING_CALLER, 1)

    async def _in_worker(self, job: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, job)


def _model_directory(shard: pb.ShardInfo, options: RouterOptions) -> Path:
    return options.model_path or Path(shard.model_path)

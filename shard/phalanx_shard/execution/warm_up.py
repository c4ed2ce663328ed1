"""GPU warm-up: compile the kernels, profile the largest step's memory, size the KV cache, capture CUDA graphs.

The steps follow from the settings and the config alone, so every rank runs the same collectives.
"""

from collections.abc import Iterator, Sequence

import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.cache_groups import whole_table
from phalanx.internal.errors import FallbackError, FatalError
from phalanx.internal.protocol import NULL_BLOCK, RESERVED_BLOCKS, blocks_for
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution.cuda_graphs import StepGraphs, default_sizes, mixed_sizes
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.sequence import Span
from phalanx_shard.layers.causal_lm import CausalLM, allocate_caches
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import LEAST_STATES, MemoryEstimate, cache_size
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.gpu import Gpu
from phalanx_shard.self_check.fallback import SelfCheck
from phalanx_shard.self_check.steps import check_overlap, check_replay
from phalanx_shard.speculative.draft_model import ModelDrafter

# For steps of other shapes, which split torch's blocks differently, and for each serving thread's cuBLAS workspace.
MARGIN_BYTES = 1 << 30
_SMALLEST_CACHE_BLOCKS = RESERVED_BLOCKS + 1
_SPARE_SLOTS = 3  # padding's, the liveness probe's, and one more, since the checks have two sequences


class WarmUp:
    def __init__(
        self,
        options: ShardOptions,
        config: ModelConfig,
        gpu: Gpu,
        models: Sequence[CausalLM],
        runner: ModelRunner,
        check: SelfCheck,
    ) -> None:
        """The models are the served one, and then the draft model if this rank has one."""
        self._options, self._config, self._gpu = options, config, gpu
        self._models, self._runner, self._check = models, runner, check
        self._drafter = runner.drafter if isinstance(runner.drafter, ModelDrafter) else None
        self._max_tokens = config.context_tokens
        if options.max_batch_total_tokens is not None:
            self._max_tokens = min(self._max_tokens, options.max_batch_total_tokens)
        self._is_decoder = models[0].can_sample and not config.has_encoder  # the others have no graphs and no overlap
        # A recurrent model computes the last step's right drafts again.
        drafts = options.max_sampled_rows - options.max_batch_size
        self._repeated_rows = drafts if runner.cache_groups[-1].is_recurrent else 0

    @torch.inference_mode()
    def run(self, cache_dtype: torch.dtype, estimate: MemoryEstimate, with_graphs: bool) -> tuple[int, int]:
        """Leaves the model with its cache and the runner with its graphs. Returns the numbers of blocks and states."""
        gpu, runner, least_state_bytes = self._gpu, self._runner, LEAST_STATES * estimate.state_bytes
        smallest_bytes = allocate_caches(self._models, _SMALLEST_CACHE_BLOCKS, cache_dtype, LEAST_STATES)
        block_bytes = smallest_bytes // _SMALLEST_CACHE_BLOCKS  # these kernels' blocks may not be as estimated
        least_bytes = (estimate.cache_bytes - least_state_bytes) // estimate.block_bytes * block_bytes
        estimate = estimate._replace(cache_bytes=least_bytes + least_state_bytes, block_bytes=block_bytes)
        self._reserve_state()
        self._zero_cache()
        for sampled_rows, prompt_tokens in self._smaller_shapes():
            self._step(sampled_rows, prompt_tokens)
        # Graphs are recorded twice: now to see what they take, and then with the addresses of the real cache.
        runner.graphs = self._record_graphs() if with_graphs and self._is_decoder else None
        with_graphs = runner.graphs is not None
        gpu.release_unused()
        self._largest_steps()
        needed_bytes = gpu.used_bytes() + MARGIN_BYTES - smallest_bytes - least_state_bytes
        # All of them, and before the next capture: destroying one frees the cuBLAS workspace of all on its stream.
        self._drop_graphs()
        gpu.release_unused()

        if needed_bytes + estimate.cache_bytes > gpu.allowed_bytes:
            measured = estimate._replace(step_bytes=needed_bytes - estimate.weight_bytes)
            raise FatalError(measured.refusal(self._options, gpu.allowed_bytes))
        spare_bytes = gpu.allowed_bytes - needed_bytes
        num_blocks, num_states = cache_size(self._options, spare_bytes, block_bytes, estimate.state_bytes)
        allocate_caches(self._models, num_blocks, cache_dtype, num_states)
        self._zero_cache()
        runner.graphs = self._record_graphs() if with_graphs else None
        if self._is_decoder:
            self._check.attempt("overlap", lambda: check_overlap(runner, self._config, len(self._options.adapters)))
            runner.overlaps_steps = "overlap" not in self._check.fallbacks
        # From here on torch reuses what it has cached before it takes more, and what does not fit shows now.
        gpu.cap_allocator()
        self._largest_steps()
        return num_blocks, num_states

    def _reserve_state(self) -> None:
        """All that the device keeps by slot, so that it is measured, and never moves under a graph."""
        options = self._options
        prompts = -(-(self._config.prefill_tokens(options) + self._repeated_rows) // (self._max_tokens // 2))
        num_slots = options.max_sampled_rows + prompts + _SPARE_SLOTS
        self._runner.device_state.reserve(num_slots, max(blocks_for(self._max_tokens), 2))  # the checks use two
        if self._runner.group.rank == 0 and self._models[0].can_sample:
            self._runner.sampler.penalties.reserve(options.max_batch_size + _SPARE_SLOTS, self._config.vocab_size)

    def _zero_cache(
        self,
    ) -> None:
        """The steps attend to positions that nothing has written."""
        for model in self._models:
            model.cache.zero(_SMALLEST_CACHE_BLOCKS)

    def _largest_steps(self) -> None:
        if self._runner.encoder is not None:
            self._runner.encoder.warm_up()
        rows = self._options.max_batch_size + self._config.prefill_tokens(self._options) + self._repeated_rows
        self._step(self._options.max_sampled_rows, rows - self._options.max_sampled_rows)
        self._step(self._options.max_sampled_rows, 0)

    def _smaller_shapes(self) -> Iterator[tuple[int, int]]:
        """Kernels choose their tiles by the number of rows, and each choice is compiled on first use."""
        rows = 1
        while rows < self._options.max_step_rows:
            if rows < self._options.max_sampled_rows:
                yield rows, 0
            if 1 < rows <= self._options.prefill_tokens:
                yield 0, rows
            rows *= 4

    def _step(self, sampled_rows: int, prompt_tokens: int) -> None:
        """So many rows that need logits, as decodes and drafts do, beside prompt chunks at the end of the context."""
        if self._models[0].pooler is not None or self._config.has_encoder:
            self._step_with_whole_texts(sampled_rows, prompt_tokens)
        if not self._is_decoder:
            return
        groups, longest = self._runner.cache_groups, self._max_tokens - 1
        blocks = whole_table(groups, [NULL_BLOCK] * blocks_for(self._max_tokens))
        admitted = [
            pb.Admission(
                token_ids=[0],
                prompt_tokens=1,
                blocks=blocks if row == 0 else blocks[: len(groups)],
                sampling=_costly(row),
            )
            for row in range(sampled_rows)
        ]
        counts = [min(longest, prompt_tokens - first) for first in range(0, prompt_tokens, longest)]
        admitted += [
            pb.Admission(
                token_ids=[0] * self._max_tokens,
                prompt_tokens=self._max_tokens,
                computed_tokens=longest - count,
                blocks=blocks,
                sampling=_costly(0),
                prompt_logprobs=True,
            )
            for count in counts
        ]
        for admission in admitted[self._options.max_batch_size : sampled_rows]:
            admission.sampling.repetition_penalty = 1  # these stand for drafts, which have no counts of their own
        for number, admission in enumerate(admitted):
            admission.id, admission.adapter = number, len(self._options.adapters)
        self._runner.open(pb.Open(vocab_size=self._config.vocab_size))
        token_counts = [1] * sampled_rows + counts
        self._runner.step(pb.Step(admitted=admitted, admissions=range(len(admitted)), token_counts=token_counts))
        if self._drafter is not None:
            self._draft_pass(self._drafter, min(sampled_rows, self._options.max_batch_size), prompt_tokens)

    def _step_with_whole_texts(self, short_texts: int, more_tokens: int) -> None:
        """Texts of one token beside long ones. They are pooled, or else a decoder starts on each."""
        config, pools = self._config, self._models[0].pooler is not None
        longest = self._max_tokens if pools else self._max_tokens // 2
        counts = [1] * short_texts + [min(longest, more_tokens - first) for first in range(0, more_tokens, longest)]
        admitted = [
            pb.Admission(
                id=number,
                token_ids=[0] * (count + (not pools)),
                prompt_tokens=count + (not pools),
                blocks=whole_table(self._runner.cache_groups, [NULL_BLOCK] * blocks_for(count + (not pools))),
                sampling=None if pools else _costly(number),
                encoder_tokens=count * config.has_encoder,
                pooling=pb.Pooling() if pools else None,
            )
            for number, count in enumerate(counts)
        ]
        for admission in admitted[self._options.max_batch_size :]:
            admission.sampling.repetition_penalty = 1
        self._runner.open(pb.Open(vocab_size=config.vocab_size))
        token_counts = [admission.prompt_tokens for admission in admitted]
        self._runner.step(pb.Step(admitted=admitted, admissions=range(len(admitted)), token_counts=token_counts))

    def _draft_pass(self, drafter: ModelDrafter, num_sequences: int, catch_up_tokens: int) -> None:
        longest = min(self._max_tokens, drafter.context_tokens) - 1
        counts = [1] * num_sequences + [min(longest, catch_up_tokens - at) for at in range(0, catch_up_tokens, longest)]
        spans = [Span.of_padding(longest - count, [0] * count) for count in counts]
        drafter.run(spans, depth=0)

    def _drop_graphs(self) -> None:
        self._runner.graphs = None
        if self._drafter is not None:
            self._drafter.graphs = None

    def _record_graphs(self) -> StepGraphs | None:
        options, check, runner = self._options, self._check, self._runner
        wanted = default_sizes(options.max_sampled_rows) if options.cuda_graphs is None else options.cuda_graphs
        if "graphs" in check.fallbacks or not (sizes := {min(size, options.max_step_rows) for size in wanted}):
            return None
        mixed = mixed_sizes(options.max_step_rows if options.cuda_graphs is None else max(sizes))

        def capture() -> StepGraphs:
            state, most, drafter = runner.device_state, options.max_batch_size, self._drafter
            graphs = StepGraphs(self._models[0], state, sizes, mixed, most, self._gpu.capture)
            if drafter is not None and drafter.forward.model.is_recordable:  # it seldom catches up on many tokens
                drafter.graphs = StepGraphs(drafter.forward.model, state, sizes, (), most, self._gpu.capture)
            return graphs

        # Two votes, since a replay has collectives: no rank may begin one unless every rank has its graphs.
        if (graphs := check.attempt("graphs", capture)) is None:
            # A failed capture keeps its memory pool, and in torch 2.11 leaves the allocator capturing.
            raise FallbackError("graphs", "a CUDA graph could not be captured, so it has to start without graphs")
        adapter = len(options.adapters)
        check.attempt("graphs", lambda: check_replay(runner, graphs, self._config, adapter, options.batch_invariant))
        if "graphs" in check.fallbacks:
            self._drop_graphs()
            return None
        return graphs


def _costly(row: int) -> pb.Sampling:
    """Every feature that takes memory. A grammar's mask takes what a watermark's does."""
    return GREEDY.to_proto(
        temperature=1,
        top_k=2,
        top_p=0.9,
        min_p=0.1,
        typical_p=0.9,
        repetition_penalty=1.1,
        watermark=pb.Watermark(gamma=0.5, delta=1),
        top_logprobs=1,
        processed_logprobs=row > 0,  # a mixed batch needs one more copy
    )

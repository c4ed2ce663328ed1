"""Checks a CUDA graph's replay against the same step in eager mode, whose kernels have passed their own check."""

import torch

from phalanx_shard.execution.batch import NO_ADAPTER, Batch, Chunk
from phalanx_shard.execution.cuda_graphs import DecodeGraphs
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.self_check.fallback import compare

# Padding changes the order of cuBLAS's sums, and many layers magnify that. A stale input is off by far more.
_TOLERANCE = 0.2


@torch.inference_mode()
def check_replay(graphs: DecodeGraphs, model: CausalLM, config: ModelConfig, device: torch.device) -> None:
    """Raises MismatchError, after its last collective. Uses blocks 1 to 3, which the smallest cache has."""
    token_ids = [(101 + 7919 * index) % config.vocab_size for index in range(min(40, config.context_tokens))]
    adapter = 0 if isinstance(model, Decoder) and model.lora_layers else NO_ADAPTER
    prompts = [Chunk(token_ids[:-2], 0, [3, 1], adapter), Chunk(token_ids[-3:], 0, [2])]
    model(Batch.of(prompts, device))
    # A token with a draft, and a lone one. Padding makes that four rows.
    chunks = [Chunk(token_ids[-2:], len(token_ids) - 2, [3, 1], adapter), Chunk(token_ids[:1], 3, [2])]
    if not graphs.covers(chunks):
        chunks = chunks[1:]
    replayed = graphs.replay(chunks)  # first, so that it finds in the cache only what it writes itself
    compare("the replayed step", replayed, model(Batch.of(chunks, device)), _TOLERANCE)

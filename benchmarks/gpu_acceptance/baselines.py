"""The jobs that time transformers and vLLM on the greedy loads, with random weights of the same shape and type."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_acceptance.loads import LOADS, WARM_UP_STEPS, Load, random_prompt
from benchmarks.gpu_acceptance.results import check, record
from benchmarks.gpu_acceptance.scale import FULL, SCALE, synchronize


def _mean_seconds(step: Callable[[], object], steps: int) -> float:
    for _ in range(WARM_UP_STEPS):  # torch.compile compiles in the first, and records its CUDA graph in the second
        step()
    synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - started) / steps


def _transformers_seconds(model: Any, load: Load, is_compiled: bool) -> float:
    """A bare loop that never waits for a token, which spares transformers the host's work in its `generate`."""
    from transformers import StaticCache

    def choose(ids: Tensor, **arguments: Any) -> Tensor:
        return model(input_ids=ids, logits_to_keep=1, **arguments).logits.argmax(dim=-1)

    forward = torch.compile(choose, fullgraph=True, dynamic=False, **SCALE.compile_options) if is_compiled else choose
    lengths = load.contexts or [load.chunk_tokens] * load.chunks
    prompts = torch.tensor([random_prompt(tokens) for tokens in lengths], device=SCALE.device)
    if not load.contexts:
        return _mean_seconds(lambda: forward(prompts, use_cache=False), load.steps)

    # A multiple of 16 spares SDPA from padding its mask.
    cache = StaticCache(config=model.config, max_cache_len=-(-(lengths[0] + WARM_UP_STEPS + load.steps) // 16) * 16)
    tokens = choose(prompts, past_key_values=cache, use_cache=True)
    positions = torch.full_like(tokens, lengths[0])

    def decode() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        tokens.copy_(forward(tokens, position_ids=positions, past_key_values=cache, use_cache=True))
        positions.add_(1)

    return _mean_seconds(decode, load.steps)


@torch.no_grad()
def time_transformers() -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**SCALE.config)
    with torch.device(SCALE.device):
        model = AutoModelForCausalLM.from_config(config, dtype=SCALE.dtype, attn_implementation="sdpa").eval()
    # Each shape takes a minute to compile, so only the two that the host would otherwise limit are compiled.
    eager = {}
    for key in ("one", "prefill", "few", "many"):
        with check(LOADS[key].name) as figures:
            eager[key] = _transformers_seconds(model, LOADS[key], is_compiled=False)
            figures.update(LOADS[key].figures(key, eager[key]), way="SDPA, not compiled")
        torch.cuda.empty_cache()
    for key in ("one", "few"):
        with check(f"{LOADS[key].name}, compiled") as figures:
            torch.compiler.reset()
            seconds = _transformers_seconds(model, LOADS[key], is_compiled=True)
            figures["step_ms"] = 1e3 * seconds
            if seconds < eager.get(key, float("inf")):  # the table shows the faster way
                record(LOADS[key].name, "passed", **LOADS[key].figures(key, seconds), way="SDPA, compiled")


def _vllm_seconds(engine: Any, load: Load) -> float:
    """vLLM schedules for itself, so a decode step is the difference between longer and shorter answers."""
    from vllm import SamplingParams

    def generate(lengths: list[int], new_tokens: int) -> float:
        prompts = [{"prompt_token_ids": random_prompt(tokens)} for tokens in lengths]
        sampling = {"temperature": 0} | (load.sampling or {})
        parameters = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **sampling)
        started = time.perf_counter()
        engine.generate(prompts, parameters, use_tqdm=False)
        return time.perf_counter() - started

    if not load.contexts:
        lengths = [load.chunk_tokens] * load.chunks
        generate(lengths, 1)
        return generate(lengths * load.steps, 1) / load.steps
    generate(load.contexts, WARM_UP_STEPS)
    shorter = generate(load.contexts, WARM_UP_STEPS)
    return (generate(load.contexts, WARM_UP_STEPS + load.steps) - shorter) / load.steps


def time_vllm() -> None:
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    from vllm import LLM

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(SCALE.config | {"architectures": ["LlamaForCausalLM"]}))
        engine = LLM(
            directory,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_num_seqs=SCALE.streams[-1],
            max_num_batched_tokens=SCALE.step_tokens,
        )
        for key in ("one", "prefill", "short", "long", "few", "many"):
            with check(LOADS[key].name) as figures:
                figures.update(LOADS[key].figures(key, _vllm_seconds(engine, LOADS[key])))


def main(library: str) -> None:
    if find_spec(library) is None:
        record(library, "skipped", "it is not installed")
    elif library == "transformers":
        time_transformers()
    elif SCALE is FULL:
        time_vllm()
    else:
        record(library, "skipped", "it needs a GPU")


if __name__ == "__main__":
    main(sys.argv[1])

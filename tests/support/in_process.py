"""One shard with no router, on a random checkpoint. Needs only what a machine with torch usually has."""

import json
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.cache_groups import whole_table
from phalanx.internal.model_files import WEIGHT_INDEX
from phalanx.internal.protocol import RESERVED_BLOCKS, blocks_for
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.distributed.rendezvous import Rendezvous
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader import loading
from phalanx_shard.loader.building import build_model
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import DummyWeights, MetaWeights
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.options import ShardOptions

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
_TENSORS_PER_FILE = 32


def write_checkpoint(directory: Path, config: dict[str, Any], dtype: torch.dtype) -> Path:
    """Building the model's meta_weights tells which tensors it reads."""
    (directory / "config.json").write_text(json.dumps(config))
    meta_weights, weights = MetaWeights(dtype), DummyWeights(dtype)
    build_model(
        WeightLoader(
            ModelConfig(directory),
            meta_weights,
            ReferenceKernels(torch.device("meta"), dtype),
            ProcessGroup(),
            dtype,
        )
    )
    files = {name: f"part-{index // _TENSORS_PER_FILE}.safetensors" for index, name in enumerate(meta_weights.shapes)}
    for file in set(files.values()):
        tensors = {
            name: weights.whole(name, meta_weights.shapes[name]).clone() for name in files if files[name] == file
        }
        save_file(tensors, directory / file)
    (directory / WEIGHT_INDEX).write_text(json.dumps({"weight_map": files}))
    return directory


def load(directory: Path, rendezvous: Rendezvous = Path(), **settings: Any) -> loading.LoadedShard:
    return loading.load(ShardOptions(**{"model_path": directory} | settings), rendezvous)


class Streams:
    """Stands in for the router. Each sequence gets all of its blocks at the start."""

    def __init__(self, shard: loading.LoadedShard) -> None:
        self.runner = shard.runner
        self.runner.open(pb.Open(vocab_size=shard.info.vocab_size))
        self._free_blocks = iter(range(RESERVED_BLOCKS, shard.info.num_blocks))
        self._numbers = count(1)
        self._running: list[int] = []

    def prefill(
        self, prompts: Sequence[list[int]], new_tokens: int, adapter: int = 0, **sampling: Any
    ) -> pb.StepResult:
        """Admit these prompts in one step, beside a decode of the sequences that are running."""
        admitted = []
        for prompt in prompts:
            wanted = blocks_for(len(prompt) + new_tokens)
            if len(blocks := list(islice(self._free_blocks, wanted))) < wanted:
                raise MemoryError("the KV cache is too small for these sequences")
            settings, number = GREEDY.to_proto(**sampling), next(self._numbers)
            admitted.append(
                pb.Admission(
                    id=number,
                    token_ids=prompt,
                    prompt_tokens=len(prompt),
                    blocks=whole_table(self.runner.cache_groups, blocks, state=number),
                    sampling=settings,
                    adapter=adapter,
                )
            )
        counts = [1] * len(self._running) + [len(prompt) for prompt in prompts]
        self._running += [admission.id for admission in admitted]
        return self._run(pb.Step(admitted=admitted, admissions=self._running, token_counts=counts))

    def decode(self, draft_tokens: int = 0) -> pb.StepResult:
        drafts = dict.fromkeys(self._running, draft_tokens) if draft_tokens else None
        return self._run(pb.Step(admissions=self._running, token_counts=[1] * len(self._running), draft_limits=drafts))

    def decode_ahead(self, steps: int) -> list[pb.StepResult]:
        """As in a server on a GPU, each step is launched before the last is collected."""
        step = pb.Step(admissions=self._running, token_counts=[1] * len(self._running))
        results, running = [], self.runner.launch(step)
        for _ in range(steps - 1):
            running, last = self.runner.launch(step), running
            results.append(_checked(last.collect()))
        return [*results, _checked(running.collect())]

    def _run(self, step: pb.Step) -> pb.StepResult:
        return _checked(self.runner.step(step))


def _checked(result: pb.StepResult) -> pb.StepResult:
    if result.errors or not result.finite:
        raise ArithmeticError(f"a step failed: {dict(result.errors)}")
    return result

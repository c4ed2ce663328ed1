"""Builds a model with no weights, so that the launcher can refuse it before it downloads them.

python -m phalanx_shard.loader.trial_build DIRECTORY CONTEXT_TOKENS REASON_FILE [--trust-remote-code]
"""

import sys
from pathlib import Path

import torch

from phalanx.internal.errors import FatalError
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader.building import build_model
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import MetaWeights
from phalanx_shard.loader.weight_loader import WeightLoader


class StackedExperts(MetaWeights):
    """Reading experts one by one would take half a minute for the largest models."""

    def __contains__(self, name: str) -> bool:
        return ".experts.0." not in name


def try_to_build(config: ModelConfig) -> None:
    """Raises FatalError."""
    if config.family is None:
        from phalanx_shard.models.transformers_backend.model import check_on_meta  # needs the extra

        check_on_meta(config)
    else:
        kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
        build_model(WeightLoader(config, StackedExperts(torch.bfloat16), kernels, ProcessGroup(), torch.bfloat16))


def main(directory: str, context_tokens: str, reason_file: str, *flags: str) -> None:
    try:
        try_to_build(ModelConfig(Path(directory), int(context_tokens), "--trust-remote-code" in flags))
    except FatalError as error:
        Path(reason_file).write_text(str(error), "utf-8", errors="replace")


if __name__ == "__main__":
    main(*sys.argv[1:])

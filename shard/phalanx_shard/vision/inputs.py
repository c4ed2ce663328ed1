"""What a step with image tokens adds to its batch: their features, their positions, and how far they may look ahead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.execution.batch import Batch, ImageRows
from phalanx_shard.execution.sequence import Ints, StepWork, rope_shift
from phalanx_shard.execution.transfers import upload
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.vision.encoder import FeatureStore


class ImageInputs:
    """Every rank has one, but only rank 0 has the features."""

    def __init__(
        self, config: ModelConfig, model: CausalLM, kernels: Kernels, group: ProcessGroup, store: FeatureStore | None
    ) -> None:
        self.store, self._kernels, self._group = store, kernels, group
        self._width = config.image_feature_width
        self._is_bidirectional = config.image_layout == "square"
        self._rotary = model.attentions[0].rotary if config.image_layout == "grid" else None
        if self._rotary is not None:
            sections, pairs = config.rope.get("mrope_section", (24, 20, 20)), self._rotary.shape[1] // 2
            # Multimodal RoPE's frequencies go by time, height and width in turn, while each has its section left.
            self._axis_of_column = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)] * 2

    def add_to(self, batch: Batch, work: StepWork) -> Batch:
        device, rows = self._kernels.device, len(work.token_ids)
        features = torch.zeros(rows, self._width, dtype=self._kernels.dtype, device=device)
        positions = work.positions()
        is_image, last_seen = np.zeros(rows, np.int32), positions.copy()
        axes = np.tile(positions + work.rope_shifts.repeat(work.counts), (3, 1))
        for index in work.with_images:
            runs, own = work.sequences[index].images, slice(*work.first_rows[index : index + 2])
            axes[:, own] = _rope_axes(runs, positions[own])
            for run in runs:
                if len(inside := own.start + np.flatnonzero(_is_in(run, positions[own]))):
                    span, first = slice(inside[0], inside[-1] + 1), run.first_row + positions[inside[0]] - run.position
                    is_image[span], last_seen[span] = 1, run.position + run.tokens - 1
                    if self.store is not None:
                        features[span] = self.store[run.key][first : first + len(inside)]
        images = ImageRows(upload(is_image, np.int32, device).bool()[:, None], self._group.all_reduce(features))
        if self._is_bidirectional:
            return replace(batch, images=images, last_seen=upload(last_seen, np.int32, device))
        if self._rotary is None:
            return replace(batch, images=images)
        rotary: Tensor = self._rotary.gather(
            0, upload(np.ascontiguousarray(axes[self._axis_of_column].T), np.int64, device)
        )
        return replace(batch, images=images, rotary=rotary, rope_positions=upload(np.arange(rows), np.int32, device))


def _is_in(run: pb.ImageRun, positions: Ints) -> Ints:
    return ((positions >= run.position) & (positions < run.position + run.tokens)).astype(np.int64)


def _rope_axes(runs: Sequence[pb.ImageRun], positions: Ints) -> Ints:
    """[3, positions]: time, height and width, which are equal for text."""
    axes = np.tile(positions, (3, 1))
    for run in runs:
        if run.grid_width:
            start, after = run.position + rope_shift(runs, run.position), run.position + run.tokens
            inside = np.flatnonzero(_is_in(run, positions))
            cells = positions[inside] - run.position
            axes[:, inside] = start + np.stack([0 * cells, cells // run.grid_width, cells % run.grid_width])
            axes[:, positions >= after] = positions[positions >= after] + rope_shift(runs, after)
    return axes

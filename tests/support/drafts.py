"""Draft models for tiny checkpoints, and costs at which drafting pays. Measured, such a draft would never be used."""

import json
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from phalanx_shard.speculative import profiling
from phalanx_shard.speculative.policy import CostCurve, Costs

CHEAP = Costs(step=CostCurve([1, 101], [1, 2]), draft_pass=CostCurve([1, 101], [0.01, 0.02]))


def write_draft(model, directory, noise=0.0, vocab_size=None, **config):
    """A copy of a tiny Llama that is right less often the more noise it has, with its vocabulary cut or padded."""
    shutil.copytree(model, directory)
    generator, tensors = torch.Generator().manual_seed(1), load_file(directory / "model.safetensors")
    for name, tensor in tensors.items():
        tensors[name] = tensor + noise * torch.randn(tensor.shape, generator=generator)
        if vocab_size and name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, vocab_size - len(tensor)))
    save_file(tensors, directory / "model.safetensors")
    config |= {"vocab_size": vocab_size} if vocab_size else {}
    (directory / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
    return directory


def fix_costs(patch=setattr, costs=CHEAP):
    """The measurement still runs, with its collectives."""
    patch(profiling, "measure", lambda *arguments, measure=profiling.measure: measure(*arguments) and costs)


def environment(scratch, *lines):
    """For a server whose shards get those costs, after every process has run these lines."""
    fixing = ["import sys", "if 'shard' in sys.orig_argv:", "    from tests.support.drafts import fix_costs"]
    (scratch / "sitecustomize.py").write_text("\n".join([*lines, *fixing, "    fix_costs()"]))
    paths = [scratch, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}

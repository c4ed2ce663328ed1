"""`phalanx shard`, except that the file named by FAULT_FILE makes it go wrong from the next step on."""

import os
from pathlib import Path

import torch

from phalanx_launcher.commands.cli import main
from phalanx_shard.execution.model_runner import ModelRunner

healthy_step = ModelRunner.launch


def faulty_step(runner, step):
    path = Path(os.environ["FAULT_FILE"])
    fault = path.read_text() if path.exists() else ""
    attention = runner._model.blocks[0].attention
    if fault == "attention":  # still finite, and right for a prompt of one token
        attention.rotary[1:] = attention.rotary[0]
    elif fault == "nan":
        attention.output.weights[0].data.fill_(torch.nan)
    elif fault == "raise":
        raise RuntimeError("injected fault")
    return healthy_step(runner, step)


ModelRunner.launch = faulty_step
main()

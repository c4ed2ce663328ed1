"""Refuses a model that cannot be built, before its weights are downloaded."""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.config import ModelConfig

logger = logging.getLogger(__name__)

_TIME_LIMIT_SECONDS = 120


def refuse_unbuildable(config: ModelConfig) -> None:
    """In a process of its own, since it needs torch. If that gives no verdict, the shards will."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-P", "-m", "phalanx_shard.loader.trial_build", str(config.directory)]
        command += [str(config.context_tokens), file.name, *["--trust-remote-code"] * config.trusts_remote_code]
        try:
            subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT_SECONDS, check=True
            )
        except subprocess.SubprocessError as error:
            logger.warning(f"could not check {config.architecture} before its download: {error}")
        if reason := Path(file.name).read_text("utf-8"):
            raise FatalError(reason)

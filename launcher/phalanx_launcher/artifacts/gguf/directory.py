"""The directory that stands for a GGUF model: the config and tokenizer files of a checkpoint, and an index of tensors.

With it, the header is parsed once, and the router knows no GGUF. It is only a cache, and each start writes it again.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx._version import __version__
from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.gguf.architectures import find_architecture
from phalanx_launcher.artifacts.gguf.config import model_config, sampling_defaults
from phalanx_launcher.artifacts.gguf.header import GgufHeader
from phalanx_launcher.artifacts.gguf.tensors import index_tensors
from phalanx_launcher.artifacts.gguf.tokenizer import GgufVocabulary
from phalanx_shard.loader.gguf.index import GGUF_INDEX

_KEPT_MODELS = 64


def describe(paths: Sequence[Path], cache: Path, version: str = "") -> tuple[Path, str | None]:
    """Returns the directory, and the reason if it has no tokenizer.

    Its name is the same on any host whose files have these headers and this `version`. Its parent's is not.
    """
    header = GgufHeader(paths)
    architecture = find_architecture(header.architecture, header.path)
    config = model_config(header, architecture)
    vocabulary = GgufVocabulary(header, config["vocab_size"])
    files = {
        GGUF_INDEX: {"parts": header.parts, "tensors": index_tensors(header, architecture, config)},
        "config.json": config,
        "generation_config.json": sampling_defaults(header) | {"eos_token_id": vocabulary.end_ids},
    }
    if vocabulary.problem is None:
        files |= {"tokenizer.json": vocabulary.tokenizer(), "tokenizer_config.json": vocabulary.tokenizer_config()}
    contents = _digest(__version__, version, [part._replace(path="") for part in header.parts])
    name = Path(_digest([part.path for part in header.parts]), contents)
    try:
        return _write(cache, name, files), vocabulary.problem
    except OSError as error:
        with suppress(OSError):  # as in a container whose cache is mounted read-only
            spare = Path(tempfile.gettempdir(), f"phalanx-gguf-{os.getuid()}")
            spare.mkdir(0o700, exist_ok=True)
            if spare.lstat().st_uid == os.getuid():
                return _write(spare, name, files), vocabulary.problem
        raise FatalError(f"cannot write to {cache} (see --huggingface-hub-cache): {error}") from error


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _write(root: Path, name: Path, files: Mapping[str, Any]) -> Path:
    """Other servers may be reading the same files, so each is replaced whole."""
    directory = root.absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as partial:
        for file, value in files.items():
            Path(partial, file).write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
            Path(partial, file).replace(directory / file)
    with suppress(OSError):
        for old in sorted(root.glob("*/*"), key=lambda each: -each.stat().st_mtime)[_KEPT_MODELS:]:
            shutil.rmtree(old)
            old.parent.rmdir()
    return directory

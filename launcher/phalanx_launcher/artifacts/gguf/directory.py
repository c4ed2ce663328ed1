"""The directory that stands for a GGUF model: the config and tokenizer files of a checkpoint, and an index of tensors.

With it, the header is parsed once, and the router knows no GGUF.
"""

from collections.abc import Sequence
from pathlib import Path

from phalanx._version import __version__
from phalanx_launcher.artifacts.derived_files import digest, write_derived
from phalanx_launcher.artifacts.gguf.architectures import find_architecture
from phalanx_launcher.artifacts.gguf.config import model_config, sampling_defaults
from phalanx_launcher.artifacts.gguf.header import GgufHeader
from phalanx_launcher.artifacts.gguf.tensors import index_tensors
from phalanx_launcher.artifacts.gguf.tokenizer import GgufVocabulary
from phalanx_shard.loader.gguf.index import GGUF_INDEX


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
    contents = digest(__version__, version, [part._replace(path="") for part in header.parts])
    return write_derived(cache, digest([part.path for part in header.parts]), contents, files), vocabulary.problem

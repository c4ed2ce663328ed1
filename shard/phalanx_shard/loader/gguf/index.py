"""Where each weight lies in a model's GGUF files. The launcher writes this, so that no shard parses a header."""

import zlib
from pathlib import Path
from typing import NamedTuple

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_shard.loader.gguf.blocks import BLOCK_TYPES

GGUF_INDEX = "gguf.index.json"


class GgufPart(NamedTuple):
    """One file."""

    path: str
    num_bytes: int
    header_bytes: int
    header_crc: int

    @staticmethod
    def of(path: Path, header_bytes: int) -> "GgufPart":
        try:
            with path.open("rb") as file:
                return GgufPart(str(path), path.stat().st_size, header_bytes, zlib.crc32(file.read(header_bytes)))
        except OSError as error:
            raise FatalError(f"cannot read {path}: {error.strerror}") from error

    def check_unchanged(self) -> None:
        if GgufPart.of(Path(self.path), self.header_bytes) != self:
            raise FatalError(f"{self.path} has changed since the server started")


class GgufTensor(NamedTuple):
    name: str  # llama.cpp's
    part: int
    offset: int  # bytes from the start of the file
    type: str
    shape: tuple[int, ...]  # [outputs, inputs], or a vector's length
    # [a, b, run]: in transformers' order, the first axis is [-1, a, b, run]. The file has it as [-1, b, a, run].
    swapped: tuple[int, ...] = ()
    added: float = 0.0  # to each value, by the converter


def read_index(directory: Path) -> tuple[list[GgufPart], dict[str, GgufTensor]]:
    """The tensors are by transformers' names."""
    index = read_json(directory / GGUF_INDEX)
    tensors = {name: GgufTensor(*fields) for name, fields in index["tensors"].items()}
    parts = [GgufPart(*fields) for fields in index["parts"]]
    return parts, {name: each._replace(shape=tuple(each.shape)) for name, each in tensors.items()}


def quantized_format(directory: Path) -> str | None:
    """Such as gguf-q4_k-q6_k, by the quantized types that the model has."""
    types = sorted({each.type.lower() for each in read_index(directory)[1].values() if each.type in BLOCK_TYPES})
    return "-".join(["gguf", *types]) if types else None


def is_gguf(directory: Path) -> bool:
    return (directory / GGUF_INDEX).exists()

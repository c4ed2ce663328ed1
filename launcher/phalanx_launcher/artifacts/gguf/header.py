"""The metadata and the list of tensors of a GGUF file, or of all the parts of a split one."""

import math
import struct
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.gguf.blocks import TYPE_NAMES
from phalanx_shard.loader.gguf.index import GgufPart, GgufTensor

Value = TypeVar("Value")

_LENGTH = struct.Struct("<Q")
_KINDS = {int: "an integer", float: "a number", str: "a string", bool: "true or false", list: "a list"}


class _Reader(gguf.GGUFReader):
    """The library's reader, but it stops at the file's end, and reads an array in one go.

    On its own it makes several numpy objects for each element: for a vocabulary, many seconds and a gigabyte.
    """

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, list[Any]] = {}  # by the id of the part that stands for one in its field
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        return {
            key: self._arrays[id(field.parts[-1])] if field.types[0] == gguf.GGUFValueType.ARRAY else field.contents()
            for key, field in self.fields.items()
        }

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise ValueError(f"it ends at byte {len(self.data):,}, and its header calls for {end:,} or more")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[NDArray[Any]], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            self._get(end, np.uint64, count)
            view, values = self.data.data, []
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(view, end)[0]
                if end > len(view):
                    break
                values.append(str(view[start:end], "utf-8", "replace"))
        elif kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), end + numbers.nbytes
        whole = self._get(orig_offs, np.uint8, end - orig_offs)
        self._arrays[id(whole)] = values
        return len(whole), [whole], [0], [gguf.GGUFValueType.ARRAY, kind]


class GgufHeader:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.path = paths[0]
        self.parts: list[GgufPart] = []
        self.tensors: dict[str, GgufTensor] = {}
        self.metadata = [self._add_part(path, len(paths)) for path in paths][0]  # noqa: RUF015
        if (count := self.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            self.refuse(f"it should have {count} tensors, and its parts have {len(self.tensors)}")
        self.architecture = self.get("general.architecture", str)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key has to be there."""
        if (value := self.metadata.get(key, default)) is None:
            self.refuse(f"its metadata has no {key}")
        if not isinstance(value, int | float if kind is float else kind):
            self.refuse(f"{key} must be {_KINDS[kind]}, not {str(value)[:40]}")
        found: Value = value  # type: ignore[assignment]
        return found

    def read_floats(self, name: str) -> list[float]:
        stored = self.tensors[name]
        if stored.type != "F32":
            self.refuse(f"{name} must be stored as F32, not {stored.type}")
        values = np.fromfile(self.parts[stored.part].path, np.float32, math.prod(stored.shape), offset=stored.offset)
        return list(values.tolist())

    def refuse(self, problem: str) -> NoReturn:
        raise FatalError(f"{self.path} cannot be served: {problem}")

    def _add_part(self, path: Path, num_parts: int) -> dict[str, Any]:
        reader, metadata = _read(path)
        number = len(self.parts)
        found = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if found != (number, num_parts):
            raise FatalError(
                f"{path} has split.no {found[0]} and split.count {found[1]}, but by its name it is part {number + 1} "
                f"of {num_parts}. The parts of a split file are named NAME-00001-of-0000N.gguf and so on"
            )
        for first, second in pairwise(sorted(reader.tensors, key=lambda each: each.data_offset)):
            if first.data_offset + first.n_bytes > second.data_offset:
                raise FatalError(f"{path} is truncated or damaged: {first.name} overlaps {second.name}")
        for tensor in reader.tensors:
            name, kind, shape = tensor.name, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
            if kind not in TYPE_NAMES:
                self.refuse(f"{name} is stored as {kind}, and Phalanx reads {', '.join(TYPE_NAMES)}")
            if name in self.tensors:
                self.refuse(f"two of its parts have {name}")
            self.tensors[name] = GgufTensor(name, number, tensor.data_offset, kind, shape)
        self.parts.append(GgufPart.of(path.resolve(), int(reader.data_offset)))  # a link may point elsewhere later
        return metadata


def _read(path: Path) -> tuple[_Reader, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise FatalError(f"{path} is not a GGUF file; a safetensors model is named by its directory")
        reader = _Reader(path)
        return reader, reader.metadata()
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise FatalError(f"{path} has a tensor type that Phalanx does not know: {error}") from error
        raise FatalError(f"{path} is truncated or damaged: {str(error)[:200]}") from error

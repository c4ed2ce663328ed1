"""The quantized layouts that kernels know. Every file format converts to one without loss. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

BLOCK = 32  # inputs. A matrix's depth and its groups are whole blocks.


@dataclass(frozen=True)
class Layout:
    """weight = scale * value(code) + offset, with a scale and an offset for each group of an output's inputs.

    A code's value is `code - zero`, or its entry in `table`, or the float8_e4m3fn with its bits. With subgroups, as in
    GGUF's K types, each subgroup multiplies its group's scale by an int8, and its offset by another.
    """

    bits: int  # 2, 3, 4, 5, 6 or 8
    group_size: int  # 0 in a format's description stands for a whole row
    scale_dtype: Literal["float16", "bfloat16", "float32"] = "float32"  # of the offsets too
    zero: int = 0
    has_offsets: bool = False
    subgroup_size: Literal[0, 16, 32] = 0
    table: tuple[int, ...] = ()  # 16 int8 values, for 4 bits
    is_fp8: bool = False

    def row_bytes(self, depth: int) -> int:
        per_group = (1 + self.has_offsets) * (4 if self.scale_dtype == "float32" else 2)
        sub_bytes = (1 + self.has_offsets) * depth // self.subgroup_size if self.subgroup_size else 0
        return depth * self.bits // 8 + -(-depth // (self.group_size or depth)) * per_group + sub_bytes

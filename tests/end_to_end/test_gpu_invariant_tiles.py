"""The batch-invariant GEMM tiles as each chip gets them. Compiling needs a process of its own, which is this file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.gpu_chips import SHARED_BYTES

# Without the number of rows, which the tiles differ in.
INSTRUCTION = r"(wgmma\.mma_async|tcgen05\.mma|mma\.sync)(?:\.\S*?(k\d+))?"


@pytest.mark.models
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_every_tile_fits_and_uses_the_same_instruction(chip):
    command = [sys.executable, "-m", "tests.end_to_end.test_gpu_invariant_tiles", str(chip)]
    variants = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert max(shared_bytes for shared_bytes, _ in variants) <= SHARED_BYTES[chip]
    (instructions,) = {tuple(instructions) for _, instructions in variants}
    assert len(instructions) == 1


def compile_products(chip):
    from phalanx_shard.kernels.cuda.backend import CudaKernels
    from phalanx_shard.kernels.cuda.linear import TILES
    from tests.support.triton_variants import HIDDEN, META, compile_only

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=META)

    compiled, kernels = compile_only(chip), CudaKernels(META, torch.bfloat16, batch_invariant=True)
    dense = kernels.pack(empty(HIDDEN, HIDDEN), None)
    quantized = kernels.pack(empty(HIDDEN, HIDDEN, dtype=torch.int8), empty(HIDDEN), empty(HIDDEN, dtype=torch.float32))
    for tile in TILES["batch-invariant"]:
        x = empty(min(tile.most_rows, 8192), HIDDEN)
        grouping = kernels.group_rows(empty(len(x), dtype=torch.int32), 1)
        kernels.linear(x, dense)
        kernels.linear(x, quantized)
        kernels.grouped_linear(x, dense, grouping, onto=x)
    return [
        (kernel.metadata.shared, sorted({"".join(found) for found in re.findall(INSTRUCTION, kernel.asm["ptx"])}))
        for kernel in compiled.values()
        if kernel.name.endswith("linear")
    ]


if __name__ == "__main__":
    print(json.dumps(compile_products(int(sys.argv[1]))))

"""One quantized layout of each kind that a format gives."""

from phalanx_shard.quantization.layout import Layout

_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

LAYOUTS = {
    "GPTQ": Layout(4, 128, has_offsets=True),
    "GPTQ 8": Layout(8, 128, has_offsets=True),
    "W4A16": Layout(4, 64, "bfloat16", zero=8),
    "W8A8": Layout(8, 0, "bfloat16", zero=128),
    "FP8": Layout(8, 0, is_fp8=True),
    "FP8 blocks": Layout(8, 128, is_fp8=True),
    "MXFP4": Layout(4, 32, "bfloat16", table=_FP4),
    "Q8_0": Layout(8, 32, "float16", zero=128),
    "Q4_1": Layout(4, 32, "float16", has_offsets=True),
    "Q5_0": Layout(5, 32, "float16", zero=16),
    "Q2_K": Layout(2, 256, "float16", has_offsets=True, subgroup_size=16),
    "Q3_K": Layout(3, 256, "float16", zero=4, subgroup_size=16),
    "Q4_K": Layout(4, 256, "float16", has_offsets=True, subgroup_size=32),
    "Q5_K": Layout(5, 256, "float16", has_offsets=True, subgroup_size=32),
    "Q6_K": Layout(6, 256, "float16", zero=32, subgroup_size=16),
    "IQ4_NL": Layout(4, 32, "float16", table=_NONLINEAR),
    "IQ4_XS": Layout(4, 256, "float16", subgroup_size=32, table=_NONLINEAR),
}

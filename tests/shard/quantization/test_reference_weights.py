"""The dense twins of the GPTQ and AWQ checkpoints hold what AutoGPTQ, auto-round and AutoAWQ dequantize."""

import runpy
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.quantized import FORMATS

QUANTIZERS = Path(__file__).parents[3] / ".venv-quantizers"
OUTPUTS, INPUTS = 128, 320

pytestmark = [pytest.mark.models, pytest.mark.skipif(not QUANTIZERS.exists(), reason="`make test-models` installs it")]


@cache
def module(path):
    return runpy.run_path(str(QUANTIZERS / path))


@pytest.fixture(autouse=True)
def auto_round_utils(monkeypatch):
    """All that auto-round's layer imports of its package, which would need more dependencies to import whole."""
    bit_packing = SimpleNamespace(**module("auto_round/utils/bit_packing.py"))
    monkeypatch.setitem(sys.modules, "auto_round.utils", SimpleNamespace(get_packing_device=None))
    monkeypatch.setitem(sys.modules, "auto_round.utils.bit_packing", bit_packing)


def through_linear(path, tensors, **arguments):
    """These libraries dequantize inside their layer, so its product with the identity is the weight."""
    bits, groups = 32 * len(tensors["qweight"]) // INPUTS, tensors["g_idx"]
    linear = module(path)["QuantLinear"](bits, int((groups == 0).sum()), INPUTS, OUTPUTS, False, **arguments).float()
    linear.load_state_dict(tensors)
    return linear(torch.eye(INPUTS)).T


auto_gptq = partial(through_linear, "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
auto_gptq_with_g_idx = partial(through_linear, "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
auto_round = partial(through_linear, "auto_round_extension/torch/qlinear_torch.py", g_idx=True)


def auto_awq(tensors):
    dequantize = module("awq/utils/packing_utils.py")["dequantize_gemm"]
    return dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 64).T


def quantize(form, layer):
    weight = torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0))
    return form.quantize(f"model.layers.0.mlp.{layer}", weight)


@pytest.mark.parametrize("layer", ["up_proj", "down_proj"])  # which some formats give 8 bits
@pytest.mark.parametrize(
    ("name", "dequantize"),
    [
        ("GPTQ", auto_gptq),
        ("GPTQ 8 by channel", auto_gptq),
        ("GPTQ dynamic", auto_gptq),
        ("GPTQ 8 act-order v2", auto_round),
        ("auto-round", auto_round),
        ("AWQ", auto_awq),
    ],
)
def test_a_twin_has_the_weights_of_the_library(name, dequantize, layer):
    tensors, twin = quantize(FORMATS[name], layer)
    assert torch.equal(dequantize(tensors), twin)


@pytest.mark.parametrize("name", ["GPTQ act-order", "GPTQ short last group"])
def test_groups_by_index_have_the_weights_of_the_library(name):
    tensors, twin = quantize(FORMATS[name], "up_proj")
    # Output 0 has a zero point of 0, stored as -1. AutoGPTQ's other layer wraps that round, but this one reads 16.
    assert torch.equal(auto_gptq_with_g_idx(tensors)[1:], twin[1:])

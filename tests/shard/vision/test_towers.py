"""The towers give what the router and the steps expect, whatever the checkpoint's files leave out."""

import json

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from phalanx_router.images.layouts import lay_out
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader.checkpoint import Checkpoint
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.vision import towers
from tests.support.images import VISION_CASES, ReferenceVision, file_of, picture, user, write_vision_model

pytestmark = pytest.mark.models


def tower_of(directory):
    config, kernels = ModelConfig(directory), ReferenceKernels(torch.device("cpu"), torch.float32)
    loader = WeightLoader(config, Checkpoint(directory, None), kernels, ProcessGroup(), torch.float32)
    return towers.TOWERS[config.image_layout](loader)


@pytest.mark.parametrize("case", VISION_CASES)
def test_any_mode_and_size_is_encoded_though_the_processor_is_told_to_convert_nothing(tmp_path, case):
    path = write_vision_model(tmp_path, case) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_convert_rgb": None, "do_resize": False}))
    tower, width = tower_of(tmp_path), ModelConfig(tmp_path).image_feature_width
    for mode, size in [("1", (1, 1)), ("L", (50, 3)), ("LA", (4, 50)), ("P", (41, 23)), ("RGBA", (90, 60))]:
        assert tower.encode(file_of(Image.new(mode, size))).shape == (lay_out(tower.layout, *size, str).tokens, width)


@pytest.mark.parametrize(("case", "given", "count"), [("Qwen3VL", None, 4), ("Qwen3VL", [], 1), ("Qwen3_5", [0], 1)])
def test_deepstack_is_counted_as_the_tower_will_have_it(tmp_path, case, given, count):
    path = write_vision_model(tmp_path, case) / "config.json"
    vision = {} if given is None else {"deepstack_visual_indexes": given}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vision_config": vision}))
    config = ModelConfig(tmp_path)
    assert config.image_feature_width == count * config.hidden_size


@pytest.mark.parametrize("case", ["Qwen3VL", "Qwen3_5"])
def test_attention_over_a_whole_image_has_a_layer_before_each_slice(tmp_path, monkeypatch, case):
    reference, file, slices = ReferenceVision(write_vision_model(tmp_path, case)), file_of(picture()), []
    inputs = reference.inputs([user(file)])
    expected = reference.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    monkeypatch.setattr(towers, "_QUERIES_PER_SLICE", 50)
    tower = tower_of(tmp_path)
    tower.modules[0].blocks[0].attn.pause.register_forward_pre_hook(lambda _, given: slices.append(given[0].shape[2]))
    assert_close(tower.encode(file)[:, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4)
    assert max(slices) == 50 < sum(slices) == len(inputs["pixel_values"])

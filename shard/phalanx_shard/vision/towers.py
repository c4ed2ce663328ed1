"""The vision towers and image processors, which are transformers' own. Only rank 0 has them."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import IMAGE_FORMATS
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.quantization.matrix import dense

Image.MAX_IMAGE_PIXELS = None  # the router has checked

_SLICED, _QUERIES_PER_SLICE = "phalanx_sliced", 1024  # so many take less time than one of the tower's linear layers


def _attend_in_slices(
    module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The encoder gives way to steps only between layers, and a photo's attention would take a CPU minutes."""
    attend = partial(nn.functional.scaled_dot_product_attention, key=key, value=value, scale=scaling)
    slices = [attend(module.pause(queries)) for queries in query.split(_QUERIES_PER_SLICE, dim=2)]
    return torch.cat(slices, dim=2).transpose(1, 2), None


transformers.AttentionInterface.register(_SLICED, _attend_in_slices)


class Tower(ABC):
    layout: pb.ImageLayout
    largest_side = 64  # of a square image that takes as much memory as any
    _processor_class: str

    def __init__(self, loader: WeightLoader) -> None:
        self._loader, self._device, self._dtype = loader, loader.kernels.device, loader.kernels.dtype
        self._config: Any = transformers.AutoConfig.from_pretrained(loader.config.directory, trust_remote_code=False)
        self._processor = getattr(transformers, self._processor_class).from_pretrained(loader.config.directory)
        self._processor.do_convert_rgb = True  # a checkpoint may leave that to the code that reads the files
        self._config._attn_implementation = "sdpa"
        self.modules: list[nn.Module] = []
        with no_init_weights():
            self._build()

    def encode(self, file: bytes) -> Tensor:
        """On the host: a row for each image token, with its embedding and then what is added after the first blocks."""
        with Image.open(io.BytesIO(file), formats=IMAGE_FORMATS) as image:
            return self._encode(ImageOps.exif_transpose(image))

    def encode_largest(self) -> Tensor:
        return self._encode(Image.new("RGB", (self.largest_side, self.largest_side)))

    @torch.inference_mode()
    def _encode(self, image: Image.Image) -> Tensor:
        inputs = self._processor(images=[image], return_tensors="pt")
        return self._features(inputs["pixel_values"], inputs).cpu()

    @abstractmethod
    def _build(self) -> None: ...

    @abstractmethod
    def _features(self, pixels: Tensor, inputs: Any) -> Tensor: ...

    def _loaded(self, module: Any, *prefixes: str) -> Any:
        """Checkpoints have its tensors under one prefix or another, by the version that wrote them."""
        stored = self._loader.checkpoint
        for name, like in module.state_dict().items():
            names: Sequence[str] = [f"{root}{prefix}.{name}" for prefix in prefixes for root in ("model.", "")]
            if (found := next((each for each in names if each in stored), None)) is None:
                raise FatalError(f"the checkpoint has no tensor {names[0]}; --max-images 0 serves it without images")
            shape = tuple(like.shape)
            whole = dense(stored.read_matrix(found, shape, *map(range, shape))) if len(shape) == 2 else None
            like.copy_(stored.read(found, shape) if whole is None else whole)
        for parameter in module.parameters():  # buffers, such as rotary frequencies, stay wide
            parameter.data = parameter.data.to(self._device, self._dtype)
        self.modules.append(module.to(self._device).eval().requires_grad_(False))
        return module


class TiledTower(Tower):
    """SmolVLM's and Idefics3's."""

    _processor_class = "Idefics3ImageProcessorPil"

    def _build(self) -> None:
        config, processor, vision = self._config, self._processor, self._config.vision_config
        self._vision = self._loaded(Idefics3VisionTransformer(vision), "vision_model")
        self._connector = self._loaded(Idefics3Connector(config), "connector")
        side = processor.max_image_size["longest_edge"]
        tiles = pb.ImageTiles(
            side=side,
            tokens=(side // vision.patch_size // config.scale_factor) ** 2,
            longest_side=processor.size.longest_edge if processor.do_resize else 0,
            splits=processor.do_image_splitting,
        )
        self.layout = pb.ImageLayout(token_id=config.image_token_id, placeholder_id=config.image_token_id, tiles=tiles)

    def _features(self, pixels: Tensor, inputs: Any) -> Tensor:
        tiles = (self._vision(tile[None].to(self._device, self._dtype)).last_hidden_state for tile in pixels[0])
        return torch.cat([self._connector(tile)[0] for tile in tiles])


class GridTower(Tower):
    """Qwen3-VL's and Qwen3.5's."""

    _processor_class = "Qwen2VLImageProcessorPil"

    def _build(self) -> None:
        config, processor = self._config, self._processor
        tower = getattr(transformers, type(config).__name__.replace("Config", "VisionModel"))
        config.vision_config._attn_implementation, processor.do_resize = _SLICED, True
        self._vision = self._loaded(tower(config.vision_config), "visual")
        for block in self._vision.blocks:
            block.attn.pause = nn.Identity()
        cell_side, size = processor.patch_size * processor.merge_size, processor.size
        grid = pb.ImageGrid(cell_side=cell_side, least_pixels=size.shortest_edge, most_pixels=size.longest_edge)
        self.layout = pb.ImageLayout(token_id=config.image_token_id, placeholder_id=config.image_token_id, grid=grid)
        self.largest_side = math.isqrt(min(size.longest_edge, self._loader.config.context_tokens * cell_side**2))

    def _features(self, pixels: Tensor, inputs: Any) -> Tensor:
        output = self._vision(pixels.to(self._device, self._dtype), inputs["image_grid_thw"].to(self._device))
        return torch.cat([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)


class SquareTower(Tower):
    """Gemma 3's. As by default in transformers, an image is not cut into crops."""

    _processor_class = "Gemma3ImageProcessorPil"

    def _build(self) -> None:
        config, self._processor.do_pan_and_scan, self._processor.do_resize = self._config, False, True
        vision = transformers.SiglipVisionModel(config.vision_config)
        self._vision = self._loaded(vision, "vision_tower.vision_model", "vision_tower")
        self._projector = self._loaded(Gemma3MultiModalProjector(config), "multi_modal_projector")
        square = pb.ImageSquare(tokens=config.mm_tokens_per_image, end_id=config.eoi_token_index)
        self.layout = pb.ImageLayout(
            token_id=config.image_token_id, placeholder_id=config.boi_token_index, square=square
        )

    def _features(self, pixels: Tensor, inputs: Any) -> Tensor:
        features: Tensor = self._projector(self._vision(pixels.to(self._device, self._dtype)).last_hidden_state)[0]
        return features


TOWERS: dict[str, type[Tower]] = {"tiles": TiledTower, "grid": GridTower, "square": SquareTower}

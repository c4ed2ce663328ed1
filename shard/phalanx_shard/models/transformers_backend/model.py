"""A transformers model as a CausalLM. It sees the flat batch as one long sequence, with our position ids."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from phalanx.internal.cache_groups import whole_table
from phalanx.internal.errors import FatalError
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.interface import AttentionSpec, Kernels, PackedWeight
from phalanx_shard.layers.attention import PagedAttention
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.layers.model_cache import ModelCache
from phalanx_shard.loader.checkpoint import Checkpoint
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.transformers_backend.attention import (
    DRY_RUN,
    PAGED,
    ForwardContext,
    UnsupportedAttentionError,
)
from phalanx_shard.models.transformers_backend.config import check_attention_is_replaceable, refuse
from phalanx_shard.quantization.matrix import Matrix
from phalanx_shard.self_check.fallback import compare

logger = logging.getLogger(__name__)

_TRIAL_TOKENS = 40  # two blocks


class TransformersModel(CausalLM):
    is_recordable = False

    def __init__(self, loader: WeightLoader) -> None:
        self._kernels, self._config = loader.kernels, loader.config
        self._is_exact = loader.weight_dtype == loader.kernels.dtype == torch.float32
        try:
            self._model = _load(loader)
            self._decoder = self._model.get_decoder()
            specs, linears = self._dry_run()
        except FatalError:
            raise
        except Exception as error:  # it is another project's code, or the checkpoint's own
            refuse(loader.config.architecture, str(error))
        modules = self._model.named_modules(remove_duplicate=False)
        self._decoder_names = [name for name, module in modules if module is self._decoder]
        self._attentions = [PagedAttention(loader.kernels, spec) for spec in specs]
        self._cache = ModelCache(loader.kernels, self._attentions)
        names = {module: f"{name}.weight" for name, module in self._model.named_modules()}
        self._weights = [
            _PackedLinear.convert(linear, _weight_of(linear, names[linear], loader), loader) for linear in linears
        ]
        # Buffers, such as rotary frequencies, and the parameters that were kept wide keep their types.
        for parameter in self._model.parameters():
            if parameter.dtype == loader.weight_dtype:
                parameter.data = parameter.data.to(loader.kernels.device, loader.kernels.dtype)
        self._model.to(loader.kernels.device)

    @property
    def attentions(self) -> list[PagedAttention]:
        return self._attentions

    @property
    def cache(self) -> ModelCache:
        return self._cache

    @property
    def weights(self) -> list[PackedWeight]:
        return self._weights

    def __call__(self, batch: Batch) -> Tensor:
        output = self._decoder(
            input_ids=batch.token_ids[None].long(),
            position_ids=batch.positions[None].long(),
            use_cache=False,
            phalanx=ForwardContext(self.plan_attention(batch), iter(self._attentions)),
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Models scale and cap their logits in their outermost code, so that runs, around a decoder that is done."""
        self._set_decoder(_FinishedDecoder(self._decoder, self._output_class(last_hidden_state=hidden[None])))
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        finally:
            self._set_decoder(self._decoder)
        return logits.float().contiguous()

    @torch.inference_mode()
    def verify(self) -> None:
        """Refuse a model whose tokens affect each other in some way that our cache and batches do not keep."""
        config, device = self._config, self._kernels.device
        ids = [(101 + 7919 * index) % config.vocab_size for index in range(min(_TRIAL_TOKENS, config.context_tokens))]
        groups = self.cache.groups
        first, table, neighbour = (
            len(ids) // 2,
            whole_table(groups, [1, 0]),
            Chunk(ids[::-1][:5], 0, whole_table(groups, [2])),
        )
        self.cache.allocate(3, self._kernels.dtype)
        try:
            self._model.set_attn_implementation("eager")
            expected = self._model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0]
            self._model.set_attn_implementation(PAGED)
            self(Batch.of([Chunk(ids[:first], 0, table)], device, len(groups)))
            hidden = self(Batch.of([neighbour, Chunk(ids[first:], first, table)], device, len(groups)))
            actual = self.logits(hidden[len(neighbour.token_ids) :])
            compare("a trial batch", actual, expected[first:], tolerance=0.01 if self._is_exact else 0.2)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            refuse(config.architecture, f"it does not work on our paged attention: {error}")
        logger.warning(
            f"{config.architecture} is not built in, so it runs through the model code of transformers "
            f"{transformers.__version__}: more slowly, and without the promise of the same answer under any load"
        )

    def _set_decoder(self, decoder: nn.Module) -> None:
        for name in self._decoder_names:
            self._model.set_submodule(name, decoder)

    @torch.no_grad()
    def _dry_run(self) -> tuple[list[AttentionSpec], list[nn.Linear]]:
        """Run two tokens, to find the attention layers and the linear layers that are really called."""
        specs: list[AttentionSpec] = []
        called: list[nn.Linear] = []
        outputs: list[Any] = []
        with ExitStack() as hooks:
            hooks.enter_context(self._decoder.register_forward_hook(lambda _, __, output: outputs.append(output)))
            for module in self._model.modules():
                if type(module) is nn.Linear:
                    hooks.enter_context(module.register_forward_hook(lambda linear, *_: called.append(linear)))
            self._model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False, phalanx=specs)
        if not specs:
            raise ValueError("it has no attention that can be replaced")
        self._output_class = type(outputs[0])
        return specs, list(dict.fromkeys(called))


class _FinishedDecoder(nn.Module):
    """Stands in for a decoder whose output is known. The model around it may still read its attributes."""

    def __init__(self, decoder: nn.Module, output: Any) -> None:
        super().__init__()
        self._original, self._output = decoder, output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._output

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "_original" else getattr(self._original, name)


class _PackedLinear(nn.Linear):
    """A linear layer that runs on our kernels."""

    kernels: Kernels
    packed: PackedWeight

    @classmethod
    def convert(cls, linear: Any, weight: Matrix, loader: WeightLoader) -> PackedWeight:
        """In place, as torch's parametrizations do it: a new module would lack the hooks and attributes of the old."""
        kernels = loader.kernels
        packed = loader.pack(weight, None if linear.bias is None else linear.bias.data)
        linear.__class__, linear.kernels, linear.packed = cls, kernels, packed
        # Code may still ask the weight for its type. If it uses the values, the NaNs show in `verify`.
        nan = torch.full((), torch.nan, dtype=kernels.dtype, device=kernels.device)
        del linear.weight
        linear.weight = nan.expand(packed.out_features, packed.in_features)
        return packed

    def forward(self, x: Tensor) -> Tensor:
        kernels, weight = self.kernels, self.packed
        y = kernels.linear(x.reshape(-1, weight.in_features).to(kernels.dtype).contiguous(), weight)
        return y.to(x.dtype).contiguous().view(*x.shape[:-1], weight.out_features)


def count_weight_bytes(loader: WeightLoader) -> int:
    """Takes a loader on the meta device."""
    model, total = _on_meta(loader.config), 0
    linears = _linears(model)
    for name, parameter in model.named_parameters():
        if name in linears:
            total += loader.pack(_read(loader, name, parameter)).nbytes
        else:
            total += parameter.numel() * loader.weight_dtype.itemsize
    return total


def check_on_meta(config: ModelConfig) -> None:
    """Refuses what its attention layers ask for, as far as a forward pass gets without any values."""
    try:
        model = _on_meta(config)
        model.set_attn_implementation(DRY_RUN)
        ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
        # With no mask, transformers reads the positions' values before the first layer.
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, phalanx=[])
    except UnsupportedAttentionError as error:
        refuse(config.architecture, str(error))
    except Exception as error:  # such as experts that have to know their tokens
        logger.debug(f"the trial on the meta device ended early: {error}")


def _on_meta(config: ModelConfig) -> Any:
    """Without its quantization, which is ours to undo."""
    trusting = {"trust_remote_code": config.trusts_remote_code}
    fields = transformers.AutoConfig.from_pretrained(config.directory, **trusting)
    vars(fields).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(fields, **trusting)


def _linears(model: nn.Module) -> dict[str, nn.Linear]:
    return {f"{name}.weight": module for name, module in model.named_modules() if type(module) is nn.Linear}


def _read(loader: WeightLoader, name: str, like: Tensor) -> Matrix:
    return loader.checkpoint.read_matrix(name, tuple(like.shape), *map(range, like.shape))


def _weight_of(linear: nn.Linear, name: str, loader: WeightLoader) -> Matrix:
    is_quantized = isinstance(loader.checkpoint, Checkpoint) and name in loader.checkpoint.quantized
    return _read(loader, name, linear.weight) if is_quantized else linear.weight.data


def _load(loader: WeightLoader) -> Any:
    config, checkpoint, dtype = loader.config, loader.checkpoint, loader.weight_dtype
    transformers.logging.disable_progress_bar()
    settings = {"dtype": dtype, "attn_implementation": "eager", "output_loading_info": True}
    if config.quantization is None and not (isinstance(checkpoint, Checkpoint) and checkpoint.quantized):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            config.directory, use_safetensors=True, trust_remote_code=config.trusts_remote_code, **settings
        )
    else:
        assert isinstance(checkpoint, Checkpoint)
        empty = _on_meta(config)
        linears = _linears(empty)
        if others := checkpoint.quantized - linears.keys():
            raise ValueError(f"{min(others)} is quantized, and is not a plain linear layer")
        # These take no memory, and last until the layers are packed.
        stand_ins = {
            name: torch.full((), torch.nan, dtype=dtype).expand(linears[name].weight.shape)
            for name in checkpoint.quantized
        }
        tensors = checkpoint.dense_tensors() | stand_ins
        model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, **settings)
    if missing := report["missing_keys"]:  # which transformers would fill with random numbers
        raise ValueError(f"its checkpoint has no tensor {min(missing)}")
    check_attention_is_replaceable(type(model), config.architecture)
    model.set_attn_implementation(DRY_RUN)
    return model.eval().requires_grad_(False)

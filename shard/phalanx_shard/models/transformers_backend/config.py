"""Checks that the Transformers backend can run an architecture, and reads the config fields that a shard needs."""

from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from phalanx.internal.errors import FatalError
from phalanx_shard.models import FAMILIES

_FIELDS = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
_FIELDS += ["max_position_embeddings", "layer_types"]
_EXPERT_COUNTS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_experts_per_tok"]
_SEE_DOCS = "docs/models.md lists those that are"
EXPORT_IT = "Exported to ONNX or TorchScript, it can be served with --model-repository; see docs/tensor-models.md"


def refuse(architecture: str, reason: str, instead: str = "") -> NoReturn:
    """By default it suggests the built-in family with the most similar name."""
    others = {_stem(name): name for name in reversed(FAMILIES) if name != architecture}
    similar = [] if architecture in FAMILIES else get_close_matches(_stem(architecture), others, n=1, cutoff=0.5)
    instead = instead or (f"The nearest that is built in is {others[similar[0]]}" if similar else _SEE_DOCS)
    raise FatalError(f"the architecture {architecture} is not supported: {reason}. {instead}")


def _stem(architecture: str) -> str:
    return architecture.partition("For")[0].lower()


def read_fields(
    directory: Path, raw: dict[str, Any], architecture: str, trust_remote_code: bool, is_quantized: bool
) -> dict[str, Any]:
    """Under their usual names, and with transformers' defaults."""
    if find_spec("transformers") is None:
        refuse(architecture, "it is not built in. With the extra `transformers` installed, it may run through that")
    import transformers

    has_own_code = "AutoModelForCausalLM" in (raw.get("auto_map") or {})
    if str(raw.get("model_type")) not in transformers.CONFIG_MAPPING and not (has_own_code and trust_remote_code):
        if has_own_code:
            refuse(architecture, "it needs the Python code in its checkpoint, which only --trust-remote-code runs")
        refuse(architecture, f"neither Phalanx nor transformers {transformers.__version__} knows it")
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except Exception as error:  # each config class checks its fields in its own way
        refuse(architecture, f"transformers cannot read its config.json: {error}")
    if not (has_own_code and trust_remote_code):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if kind is None or config.is_encoder_decoder or kind.__name__ not in (config.architectures or [kind.__name__]):
            _refuse_by_kind(architecture, config)
        check_attention_is_replaceable(kind, architecture)

    text = config.get_text_config()
    if is_quantized and (text is not config or any(getattr(text, name, None) for name in _EXPERT_COUNTS)):
        refuse(architecture, "it is not built in, and so cannot be quantized while it has experts or is multimodal")
    if getattr(text, "is_heterogeneous", False):  # these shapes only serve estimates; the dry run finds each layer's
        text = text.per_layer_config[0]
    fields = {name: getattr(text, name, None) for name in _FIELDS}
    # transformers applies RoPE itself. These two scalings also change the context length.
    if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") in ("yarn", "longrope"):
        fields["rope_parameters"] = rope
    return fields


def _refuse_by_kind(architecture: str, config: Any) -> NoReturn:
    if config.is_encoder_decoder:
        refuse(architecture, "it is an encoder-decoder, and of those Phalanx has only T5, mT5 and BART", _SEE_DOCS)
    if (text := config.get_text_config()) is not config and "Generation" in architecture:
        refuse(architecture, f"it is a multimodal model around a {text.model_type} decoder, and is not built in")
    if architecture.endswith("ForCausalLM"):
        refuse(architecture, f"it is not built in, nor what transformers generates with for a {config.model_type}")
    refuse(architecture, "it does not generate text, and is no embedder, reranker or classifier", EXPORT_IT)


def check_attention_is_replaceable(kind: Any, architecture: str) -> None:
    if not kind.is_backend_compatible():
        refuse(architecture, "its code in transformers does not let its attention be replaced")

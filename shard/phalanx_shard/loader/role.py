"""Works out what a checkpoint is for, and which family builds it. Imports no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from phalanx.internal.errors import FatalError
from phalanx.internal.pooling_config import PoolingConfig, read_pooling
from phalanx_shard.models import FAMILIES, OLDER_NAMES, Family
from phalanx_shard.models.encoder_families import ENCODER_DECODERS, ENCODERS
from phalanx_shard.models.transformers_backend.config import EXPORT_IT, refuse

_POOLING_DECODERS = ("llama", "mistral", "qwen2", "qwen3")  # by model type
_OWN_CODE = ("AutoModel", "AutoModelForSequenceClassification", "AutoModelForTokenClassification")


class Role(NamedTuple):
    architecture: str
    family: Family | None  # the Transformers backend has none
    can_sample: bool = True
    has_encoder: bool = False
    pooling: PoolingConfig | None = None
    why_no_pooling: str = ""  # if its files ask for that


def find_role(directory: Path, raw: dict[str, Any]) -> Role:
    role, kind = _as_decoder(raw), str(raw.get("model_type"))
    try:
        if (pooling := read_pooling(directory)) is not None:
            _check_can_pool(role.architecture, raw, pooling)
    except FatalError as error:
        if role.family is None and not role.architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise
        return role._replace(why_no_pooling=str(error))  # it is still of use
    if role.family is not None:
        return role._replace(pooling=pooling)
    if pooling is not None:
        decoders = {each.model_type: each for each in FAMILIES.values() if each.model_type in _POOLING_DECODERS}
        family = (decoders | ENCODERS | ENCODER_DECODERS)[kind]
        return Role(role.architecture, family, can_sample=False, has_encoder=kind not in decoders, pooling=pooling)
    if kind in ENCODER_DECODERS and role.architecture.endswith(("Generation", "LMHeadModel", "BartModel")):
        return Role(role.architecture, ENCODER_DECODERS[kind], has_encoder=True)
    return role


def _as_decoder(raw: dict[str, Any]) -> Role:
    """As in transformers, `model_type` chooses the code. `architectures` has to say that the model generates text."""
    declared = [str(name) for name in raw.get("architectures") or ()]
    named = [name for name in (OLDER_NAMES.get(name, name) for name in declared) if name in FAMILIES]
    typed = [
        name for name, family in FAMILIES.items() if raw.get("model_type") in (family.model_type, *family.other_types)
    ]
    has_own_code = "AutoModelForCausalLM" in (raw.get("auto_map") or {})
    if (named or not declared) and (found := typed or ([] if has_own_code else named)):
        return Role(found[0], FAMILIES[found[0]])
    return Role(declared[0] if declared else str(raw.get("model_type", "(none declared)")), None)


def _check_can_pool(architecture: str, raw: dict[str, Any], pooling: PoolingConfig) -> None:
    kind, known = raw.get("model_type"), [*ENCODERS, *_POOLING_DECODERS]
    if kind not in known and not (kind in ("t5", "mt5") and pooling.output == "embedding"):
        reason = f"an embedder, reranker or classifier must be of one of the types {', '.join(known)}"
        refuse(architecture, reason, EXPORT_IT)
    if any(name in (raw.get("auto_map") or {}) for name in _OWN_CODE):
        refuse(architecture, "it needs the Python code in its checkpoint", EXPORT_IT)
    if kind in _POOLING_DECODERS and (raw.get("is_causal") is False or raw.get("use_bidirectional_attention")):
        refuse(architecture, "it is a decoder without its causal mask", EXPORT_IT)
    if pooling.score_ids and kind not in _POOLING_DECODERS:
        refuse(architecture, "LogitScore needs a decoder", EXPORT_IT)

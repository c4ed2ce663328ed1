"""The RoPE parameters and scaling in a config.json, normalized to the form that transformers 5 uses."""

from collections.abc import Mapping
from typing import Any

from phalanx.internal.errors import FatalError

Rope = dict[str, Any]

# Each type of scaling, and the parameters that it cannot do without.
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": (),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_DEFAULT_THETA = 10000.0


def read_rope(config: Mapping[str, Any], for_windows: bool = False) -> Rope:
    """`config` has no nulls. A few families give the blocks that have a window parameters of their own."""
    given = config.get("rope_parameters", {})
    if "full_attention" in given:
        given = given.get("sliding_attention" if for_windows else "full_attention") or {}
    if (scaling := config.get("rope_scaling")) and not for_windows:
        given = {key: given.get(key) for key in ("rope_theta", "partial_rotary_factor")} | scaling
    positions = config["max_position_embeddings"]
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_local_base_freq" if for_windows else "rope_theta", _DEFAULT_THETA),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "original_max_position_embeddings": positions,
        **{key: value for key, value in given.items() if value is not None},
    }
    original = config.get("original_max_position_embeddings", rope["original_max_position_embeddings"])
    kind = "longrope" if "short_factor" in rope else rope["rope_type"]  # early Phi-3 configs call it su or yarn
    if kind not in _NEEDED:
        raise FatalError(f"config.json: unknown rope scaling {kind!r}; Phalanx knows {', '.join(_NEEDED)}")
    if missing := [key for key in _NEEDED[kind] if key not in rope]:
        raise FatalError(f"config.json: rope scaling {kind!r} needs {', '.join(missing)}")
    return {"factor": positions / original, **rope, "rope_type": kind, "original_max_position_embeddings": original}


def context_limits(rope: Rope, max_positions: int) -> tuple[int, int]:
    """The context that is served by default, and the longest that can be asked for.

    Past the first, dynamic scaling and LongRoPE change the frequencies for all tokens, cached ones included. So a
    server that is asked for more uses the frequencies of its longest sequence throughout.
    """
    original = rope["original_max_position_embeddings"]
    match rope["rope_type"]:
        case "longrope":
            return min(original, max_positions), max_positions
        case "dynamic":
            return max_positions, int(max_positions * rope["factor"])
        case "yarn":
            max_positions = max(max_positions, int(original * rope["factor"]))
    return max_positions, max_positions

"""The values of vLLM's flags, where they are written otherwise than ours. Bad ones raise ValueError."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from phalanx_launcher.config.foreign_flags import NoEffectError, UnsupportedError

_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_CHECKED_FORMATS = {"awq_marlin": "awq", "gptq_marlin": "gptq", "auto_awq": "awq", "auto_gptq": "gptq"}
_CHECKED_FORMATS |= {name: name for name in ("awq", "gptq", "marlin", "compressed-tensors", "fp8")}
_DETECTED_FORMATS = ("gguf", "mxfp4", "moe_wna16")
_NO_CLIENT_CHECK = "callers' certificates are checked only with --ssl-ca-certs and --ssl-cert-reqs 2"


def count(text: str) -> str:
    """8k is 8000, and 8K is 8192."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmKM])", text.strip())
    return str(int(Decimal(match[1]) * _MULTIPLIERS[match[2]])) if match else text


def count_or_auto(text: str) -> str | None:
    return None if text.lower() in ("auto", "-1") else count(text)


def quantization(method: str) -> str | None:
    if method.lower() == "none":
        return None
    if method in _DETECTED_FORMATS:
        raise NoEffectError("a checkpoint's format is found from its files")
    if method not in _CHECKED_FORMATS:
        raise UnsupportedError(f"there is no {method} here; --quantize int8 or int4 rounds a model while loading it")
    return _CHECKED_FORMATS[method]


def ignores_generation_config(source: str) -> bool:
    if source not in ("auto", "vllm"):
        raise UnsupportedError("it may be auto or vllm; give other defaults to --override-generation-config")
    return source == "vllm"


def origins(text: str) -> list[str]:
    return [str(each) for each in _parsed(text, list)]


def adapters(modules: Sequence[str]) -> list[str]:
    """Each is NAME=PATH, or a JSON object with those two."""
    objects = [_parsed(each, dict) if each.lstrip().startswith("{") else each for each in modules]
    if any(isinstance(each, dict) and not {"name", "path"} <= each.keys() for each in objects):
        raise ValueError('an object needs "name" and "path"')
    return [f"{each['name']}={each['path']}" if isinstance(each, dict) else each for each in objects]


def speculation(text: str, _: object) -> Mapping[str, Any]:
    config = _parsed(text, dict)
    model, tokens = config.get("model"), config.get("num_speculative_tokens")
    method = config.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    # As in vLLM, a model's name tells the heads that are trained for one model from a model of its own.
    if method not in ("ngram", "ngram_gpu", "draft_model") or re.search("eagle|medusa", str(model), re.IGNORECASE):
        raise NoEffectError("only the methods ngram and draft_model exist here; see --speculate and --draft-model")
    if tokens is None or (method == "draft_model" and not model):
        raise ValueError('it needs "num_speculative_tokens", and "model" unless "method" is "ngram"')
    draft = "@".join(map(str, filter(None, [model, config.get("revision")])))
    return {"speculate": str(tokens), "draft_model": draft if method == "draft_model" else None}


def structured_outputs(text: str, _: object) -> Mapping[str, Any]:
    config = _parsed(text, dict)
    if others := [key for key, value in config.items() if value and key not in ("backend", "reasoning_parser")]:
        raise UnsupportedError(f"there is no {others[0]} here")
    if not config.get("reasoning_parser"):
        raise NoEffectError("grammars always use llguidance")
    return {"reasoning_parser": str(config["reasoning_parser"])}


def image_limit(text: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """{"image": 4}, {"image": {"count": 4}}, or the older image=4,video=0."""
    is_pairs = re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text)
    limit = (dict(pair.split("=") for pair in text.split(",")) if is_pairs else _parsed(text, dict)).get("image")
    limit = limit.get("count") if isinstance(limit, dict) else limit
    if given.get("language_model_only"):
        raise NoEffectError("--language-model-only allows no images")
    if limit is None:
        raise NoEffectError("only its count of images is read, since there is no audio or video here")
    return {"max_images": str(limit)}


def client_authorities(path: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    if given.get("ssl_cert_reqs") != "2":
        raise NoEffectError(_NO_CLIENT_CHECK)
    return {"tls_client_ca": path}


def client_certificates(mode: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The ssl module's numbers: 0 asks for none, 1 takes callers without one, and 2 requires one."""
    if mode != "0" and (mode != "2" or not given.keys() & {"ssl_ca_certs", "tls_client_ca"}):
        raise UnsupportedError(_NO_CLIENT_CHECK)
    return {}


def same_revision(revision: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    if revision != given.get("revision", "main") or (revision != "main" and "tokenizer" in given):
        raise UnsupportedError("all of a model's files come from --revision, and another tokenizer's from main")
    return {}


def _parsed(text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"it must be a JSON {'array' if kind is list else 'object'}")
    return value

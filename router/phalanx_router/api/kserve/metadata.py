"""Finding and describing models. The descriptions' keys are the same in JSON and in the gRPC messages."""

from collections.abc import Iterable
from typing import Any

from phalanx import __version__
from phalanx_router.api.kserve.tensors import DATATYPES, Signature, Spec
from phalanx_router.errors import UnknownModelError
from phalanx_router.model import Model
from phalanx_router.registry import ONLY_VERSION, Registry

_PLATFORM = "phalanx"

SERVER: dict[str, Any] = {
    "name": _PLATFORM,
    "version": __version__,
    "extensions": ["model_configuration", "binary_tensor_data", "parameters", "generate"],
}


def find(registry: Registry, name: str, version: str | None) -> tuple[Model, str]:
    """The model, and the adapter if that is what was named. This protocol has no default model."""
    if not name:
        raise UnknownModelError("the request names no model")
    return registry.find_with_adapter(name, version)


def of_model(name: str, signature: Signature) -> dict[str, Any]:
    def described(specs: Iterable[Spec]) -> list[dict[str, Any]]:
        return [{"name": spec.name, "datatype": spec.datatype, "shape": spec.shape} for spec in specs]

    return {
        "name": name,
        "versions": [ONLY_VERSION],
        "platform": _PLATFORM,
        "inputs": described(signature.inputs),
        "outputs": described(signature.outputs),
    }


def configuration(name: str, signature: Signature) -> dict[str, Any]:
    def described(spec: Spec) -> dict[str, Any]:
        return {"name": spec.name, "data_type": DATATYPES[spec.datatype].config_name, "dims": spec.shape}

    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": [{**described(spec), "optional": spec.optional} for spec in signature.inputs],
        "output": [described(spec) for spec in signature.outputs],
        "model_transaction_policy": {"decoupled": signature.is_decoupled},
    }

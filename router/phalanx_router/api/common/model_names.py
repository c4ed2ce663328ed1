"""Finding the language model, and the adapter, that a body's `model` names."""

from phalanx_router.engine.language_model import GENERATE, LanguageModel
from phalanx_router.lifecycle.registry import Registry

# What TGI's manual and the Hugging Face client put in `model`, which TGI never looked at.
PLACEHOLDER_MODELS = ("tgi", "dummy", "-")


def find_model(registry: Registry, name: str) -> tuple[LanguageModel, str]:
    """An adapter's name finds the model that it adapts. The second result is that name, or else empty."""
    return registry.find_with_adapter(GENERATE, "" if name in PLACEHOLDER_MODELS else name)


def without_placeholder(registry: Registry, name: str) -> str:
    return "" if name in PLACEHOLDER_MODELS and registry.owner_of(name) is None else name

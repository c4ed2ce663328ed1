"""Where API modules find models."""

from collections.abc import Iterator

from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.errors import UnavailableError, UnknownModelError
from phalanx_router.tensor_models.repository import Repository

ONLY_VERSION = "1"


class Registry:
    """Iterates over the language models: none while they load, and the first is the default."""

    def __init__(self) -> None:
        self._models: list[LanguageModel] = []
        self.tensors = Repository()

    @property
    def expects_language_model(self) -> bool:
        return not self.tensors.is_open or bool(self.tensors.options.language_model_names)

    def __iter__(self) -> Iterator[LanguageModel]:
        return iter(self._models)

    def add(self, model: LanguageModel) -> None:
        self._models.append(model)

    def find(self, name: str | None = None, version: str | None = None) -> LanguageModel:
        if name in self.tensors:
            raise UnknownModelError(f"{name} is a tensor model, and this needs a language model")
        if not self.expects_language_model:
            served = ", ".join(model.name for model in self.tensors) or "none"
            raise UnknownModelError(f"this server has no language model (see --model-id); its tensor models: {served}")
        if not self._models:
            raise UnavailableError("the model is still loading")
        model = next((model for model in self if not name or name in model.names), None)
        if model is None:
            served = ", ".join(model.info.model for model in self)
            if adapters := ", ".join(adapter for model in self for adapter in model.info.adapters):
                served += f", with the adapters {adapters}"
            if tensor_models := ", ".join(model.name for model in self.tensors):
                served += f", and the tensor models {tensor_models}"
            raise UnknownModelError(f"no such model; this server has {served} (see --served-model-name)")
        if version and version != ONLY_VERSION:
            raise UnknownModelError(f"{model.info.model} has only version {ONLY_VERSION}")
        return model

    def find_with_adapter(self, name: str, version: str | None = None) -> tuple[LanguageModel, str]:
        """For APIs in which a model's name may be an adapter's. The second result is empty if it is not."""
        adapted = next((model for model in self if name in model.info.adapters), None)
        return (self.find(adapted.info.model, version), name) if adapted else (self.find(name, version), "")

    async def is_ready(self) -> bool:
        """A broken tensor model does not take the server out of service, unless there is nothing else."""
        if not self.tensors.is_ready:
            return False
        if not self.expects_language_model:
            return not self.tensors.has_only_failures
        return bool(self._models) and all([await model.is_ready() for model in self])

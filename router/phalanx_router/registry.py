"""Where API modules find models."""

from collections.abc import Iterator

from phalanx_router.errors import UnavailableError, UnknownModelError
from phalanx_router.model import Model

_ONLY_VERSION = "1"


class Registry:
    """Empty while the server loads. The first model is the default."""

    def __init__(self) -> None:
        self._models: dict[str, Model] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def add(self, model: Model) -> None:
        self._models[model.info.model] = model

    def find(self, name: str | None = None, version: str | None = None) -> Model:
        if not self._models:
            raise UnavailableError("the model is still loading")
        model = self._models.get(name or next(iter(self._models)))
        if model is None:
            raise UnknownModelError(f"no such model; this server has {', '.join(self._models)}")
        if version and version != _ONLY_VERSION:
            raise UnknownModelError(f"{model.info.model} has only version {_ONLY_VERSION}")
        return model

    async def is_ready(self) -> bool:
        return bool(self._models) and all([await model.is_ready() for model in self])

"""What the router needs from whoever starts its shards."""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phalanx_router.model import ModelInfo

_RETRY_SECONDS = 1


class Supervision:
    """For shards that were started separately, which someone else has to restart. The launcher has a subclass."""

    generation = 0  # how often the shards have been replaced, as far as the router has heard

    def report_serving(self, info: "ModelInfo", ports: dict[str, int]) -> None:
        """The model is ready for the first time."""

    def report_recovered(self) -> None:
        """New shards have passed their probe."""

    async def replace_shards(self, generation: int, cause: str, explained_crashes: int) -> None:
        """Return once it is worth connecting again. So many of the latest crashes were one request's doing."""
        await asyncio.sleep(_RETRY_SECONDS)

    async def listen(self) -> str:
        """Keep `generation` current. Returns the cause, if it comes to the point that no more shards are started."""
        return await asyncio.Future[str]()

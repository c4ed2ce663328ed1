"""What a model that pools offers to requests, whether it runs on shards or in a repository's worker."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from phalanx.internal.pooling_config import PoolingConfig
from phalanx_router.pooling.inputs import InputTokenizer

Result = TypeVar("Result")


class PoolingBackend:
    def __init__(
        self,
        config: PoolingConfig,
        tokenizer: InputTokenizer,
        threads: int,
        width: int = 0,
        least_width: int | None = 1,
    ) -> None:
        """`least_width` is how far an embedding may be shortened. None is not at all."""
        self.config, self.tokenizer, self.width, self.least_width = config, tokenizer, width, least_width
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="tokenizing")

    async def in_worker(self, job: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, job)

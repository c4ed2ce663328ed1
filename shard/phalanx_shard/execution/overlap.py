"""Overlapping steps: one thread launches them as they arrive, while another waits for their results."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def produced_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, and the same exception if there is one, but made in a thread as early as they can be."""
    made: SimpleQueue[Future[Item] | None] = SimpleQueue()

    def produce() -> None:
        next_one: Future[Item] = Future()
        try:
            for item in items:
                next_one.set_result(item)
                made.put(next_one)
                next_one = Future()
        except BaseException as error:
            next_one.set_exception(error)
            made.put(next_one)
        made.put(None)

    threading.Thread(target=produce, name="launch", daemon=True).start()
    while (future := made.get()) is not None:
        yield future.result()

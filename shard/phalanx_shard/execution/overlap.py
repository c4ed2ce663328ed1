"""Overlapping steps: one thread launches them as they arrive, while another waits for their results."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def produced_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, and the same exception if there is one, but made in a thread as early as they can be."""
    made: SimpleQueue[Item | BaseException] = SimpleQueue()

    def produce() -> None:
        try:
            while True:
                made.put(next(items))
        except BaseException as ending:
            made.put(ending)

    threading.Thread(target=produce, name="launch", daemon=True).start()
    while not isinstance(item := made.get(), BaseException):
        yield item
    if not isinstance(item, StopIteration):
        raise item

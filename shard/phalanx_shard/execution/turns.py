"""A lock that threads get in the order in which they asked. Python's own may starve one of them."""

import threading


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tickets = self._served = 0

    def acquire(self) -> None:
        with self._changed:
            ticket, self._tickets = self._tickets, self._tickets + 1
            self._changed.wait_for(lambda: self._served == ticket)

    def release(self) -> None:
        with self._changed:
            self._served += 1
            self._changed.notify_all()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

"""Tells the two meanings of SIGHUP apart: the terminal has closed, or someone wants a rolling restart.

The sender does not show which, since a shell passes a hang-up on with an ordinary `kill`. So it is a hang-up if the
controlling terminal goes at about the same time. One that went long ago, as after `disown`, makes no difference.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0  # also how long a terminal may outlast its signal
_POLLS_FOR_SIGNAL = 3  # and a signal its terminal

_listeners: list[Callable[[], object]] = []


def watch() -> None:
    """From now on, a hang-up does what SIGTERM does, unless `nohup` started this process."""
    signals: SimpleQueue[None] = SimpleQueue()
    has_nohup = signal.signal(signal.SIGHUP, lambda *_: signals.put(None)) == signal.SIG_IGN
    threading.Thread(target=_watch, args=(signals, _has_terminal(), has_nohup), name="hangups", daemon=True).start()


@contextmanager
def otherwise(callback: Callable[[], object]) -> Iterator[None]:
    """Any other SIGHUP calls this, from another thread."""
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)


def _watch(signals: SimpleQueue[None], has_terminal: bool, has_nohup: bool) -> None:
    polls_left = _POLLS_FOR_SIGNAL if has_terminal else 0
    while polls_left:
        try:
            signals.get(timeout=_POLL_SECONDS)
        except Empty:
            polls_left -= not _has_terminal()
            continue
        if _has_terminal():
            time.sleep(_POLL_SECONDS)
        if _has_terminal():
            _pass_on()
        elif not has_nohup:
            logger.info("the terminal has closed")
            os.kill(os.getpid(), signal.SIGTERM)
            return  # the shell and the kernel may each send one, and a second SIGTERM would skip the draining
    while True:
        signals.get()
        _pass_on()


def _pass_on() -> None:
    if not _listeners:
        logger.info("SIGHUP does nothing while there are no shards to restart")
    for listener in list(_listeners):
        with suppress(RuntimeError):  # its event loop has just closed
            listener()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True

"""The errors that end a process with a message instead of a traceback."""


class FatalError(Exception):
    """The server cannot start or go on, for a reason that the message tells its operator."""


class FallbackError(FatalError):
    """A fast path has failed and spoilt this process. The launcher starts a new one that does without it."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part

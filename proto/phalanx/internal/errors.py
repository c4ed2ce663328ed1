"""The error that ends a process with a message instead of a traceback."""


class FatalError(Exception):
    """The server cannot start or go on, for a reason that the message tells its operator."""

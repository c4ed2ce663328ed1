"""Phalanx's Python client. The names listed here and the messages of `phalanx.v1` are public; the rest is not."""

from phalanx._client import AsyncClient, Client, GenerateOptions, Message, PhalanxError
from phalanx._version import __version__

__all__ = ["AsyncClient", "Client", "GenerateOptions", "Message", "PhalanxError", "__version__"]

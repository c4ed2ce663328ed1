"""Claims a Unix socket's path, since gRPC would replace any socket that it finds there, even a live one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from phalanx.internal.errors import FatalError


@contextmanager
def claimed(path: Path | str) -> Iterator[None]:
    lock = FileLock(f"{path}.lock", timeout=0)
    try:
        Path(path).parent.mkdir(0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise FatalError(f"another server is using {path}; choose another --shard-uds-path") from error
    except OSError as error:
        raise FatalError(f"cannot use {path} (--shard-uds-path): {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()

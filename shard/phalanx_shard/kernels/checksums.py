"""Checksums of the files in a kernel cache. Neither numba nor Triton has any, and both run what they find there."""

import hashlib
from pathlib import Path


def record(path: Path) -> None:
    _beside(path).write_bytes(_checksum(path))


def is_intact(path: Path) -> bool:
    try:
        return _beside(path).read_bytes() == _checksum(path)
    except OSError:
        return False


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()

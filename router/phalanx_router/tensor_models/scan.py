"""Scanning a model repository: NAME/config.yaml and NAME/VERSION/."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from phalanx_router.tensor_models.config import CONFIG_FILE, MAX_VERSION

_MAX_CONFIG_BYTES = 4 << 20  # room for the labels of a large classifier
_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]{8,}(Z|[-+][0-9:]{5})"
_EPOCH = datetime.fromtimestamp(0, UTC)


class Files(NamedTuple):
    """A version's directory, which compares equal until something in it changes."""

    directory: Path
    stamps: frozenset[tuple[str, int, int, int]]  # a file's path, size, and times of modification and change

    def still_has(self, earlier: "Files") -> bool:
        """Whatever has been added, and whoever owns or links to the files now."""
        return {stamp[:3] for stamp in earlier.stamps} <= {stamp[:3] for stamp in self.stamps}


class Listing(NamedTuple):
    config: bytes | str  # the file's content, or what is wrong with it
    versions: Mapping[int, Files]


def scan(repository: Path) -> dict[str, Listing | None]:
    """None for a model that cannot be listed just now. Raises OSError if the repository cannot."""
    names = sorted(name for name in _directories(repository) if name.isprintable() and name != "lost+found")
    return {name: _list_model(repository / name) for name in names}


def list_files(directory: Path) -> Files:
    stamps = set()
    for parent, directories, names in os.walk(directory):
        directories[:] = filter(_is_visible, directories)
        for path in (Path(parent, name) for name in filter(_is_visible, names)):
            try:
                status = path.stat()
            except OSError:  # it has just gone, or is a link to nothing
                continue
            stamps.add((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return Files(directory, frozenset(stamps))


def settle(settled: Listing, before: Listing, now: Listing) -> Listing:
    """Only what two scans in a row agree on replaces what has settled, since the rest may still be being written."""
    versions = {
        number: (now if now.versions.get(number) == before.versions.get(number) else settled).versions.get(number)
        for number in {*settled.versions, *now.versions}
    }
    config = now.config if now.config == before.config else settled.config
    return Listing(config, {number: files for number, files in versions.items() if files is not None})


def version_number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,32}", text) and int(text) <= MAX_VERSION else None


def _number_of_directory(name: str) -> int | None:
    """As in Navi, an RFC 3339 time stands for its milliseconds since 1970."""
    try:
        if re.fullmatch(_TIME, name):
            name = str((datetime.fromisoformat(name) - _EPOCH) // timedelta(milliseconds=1))
    except ValueError:  # no such day
        return None
    return version_number(name)


def _list_model(directory: Path) -> Listing | None:
    try:
        numbers = {name: _number_of_directory(name) for name in sorted(_directories(directory))}
    except OSError:
        return None
    versions = {number: list_files(directory / name) for name, number in numbers.items() if number is not None}
    return Listing(_read_config(directory), versions)


def _read_config(directory: Path) -> bytes | str:
    path = directory / CONFIG_FILE
    try:
        if not os.path.lexists(path):
            is_misnamed = path.with_suffix(".yml").exists()
            return f"{directory.name}/config.yml must be called {CONFIG_FILE}" if is_misnamed else b""
        if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
            return f"{directory.name}/{CONFIG_FILE} must be a file of at most {_MAX_CONFIG_BYTES} bytes"
        return path.read_bytes()
    except OSError as error:
        return f"cannot read {directory.name}/{CONFIG_FILE}: {error.strerror}"


def _directories(parent: Path) -> list[str]:
    return [path.name for path in parent.iterdir() if _is_visible(path.name) and os.path.isdir(path)]  # noqa: PTH112


def _is_visible(name: str) -> bool:
    return not name.startswith(".")

"""A cache of JSON files that the launcher derives from a model's own. Each start writes its model's again."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError

_KEPT_MODELS = 64


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def write_derived(cache: Path, place: str, contents: str, files: Mapping[str, Any]) -> Path:
    """Returns their directory, which is named `contents` and lies in one named `place`."""
    try:
        return _write(cache, Path(place, contents), files)
    except OSError as error:
        with suppress(OSError):  # as in a container whose cache is mounted read-only
            spare = Path(tempfile.gettempdir(), f"{cache.name}-{os.getuid()}")
            spare.mkdir(0o700, exist_ok=True)
            if spare.lstat().st_uid == os.getuid():
                return _write(spare, Path(place, contents), files)
        raise FatalError(f"cannot write to {cache} (see --huggingface-hub-cache): {error}") from error


def _write(root: Path, name: Path, files: Mapping[str, Any]) -> Path:
    """Other servers may be reading the same files, so each is replaced whole."""
    directory = root.absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as partial:
        for file, value in files.items():
            Path(partial, file).write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
            Path(partial, file).replace(directory / file)
    with suppress(OSError):
        for old in sorted(root.glob("*/*"), key=lambda each: -each.stat().st_mtime)[_KEPT_MODELS:]:
            shutil.rmtree(old)
            old.parent.rmdir()
    return directory

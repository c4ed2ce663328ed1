"""Models in S3. boto3 is an extra and slow to import, so only this module uses it, and only when it is called."""

import hashlib
import logging
import shutil
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import stays_inside

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

logger = logging.getLogger(__name__)

SCHEME = "s3://"
_CONNECTIONS = 16
_CONNECT_SECONDS = 10


class Object(NamedTuple):
    size: int
    etag: str


@dataclass(frozen=True)
class Prefix:
    bucket: str
    key: str  # empty, or with a slash at its end, so that "model" does not take in "model-2"

    @staticmethod
    def parse(url: str) -> "Prefix":
        bucket, _, key = url.removeprefix(SCHEME).partition("/")
        if not url.startswith(SCHEME) or not bucket:
            raise FatalError(f"{url} is not of the form s3://BUCKET/PREFIX/")
        if key.endswith(".tar.gz"):
            raise FatalError(f"{url} is an archive; give the prefix of a model's uncompressed files")
        return Prefix(bucket, key if not key or key.endswith("/") else f"{key}/")

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}"

    def objects(self) -> dict[str, Object]:
        """By their names below the prefix, without the markers that consoles make for folders."""
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.key)
            return {
                entry["Key"].removeprefix(self.key): Object(entry["Size"], entry["ETag"])
                for page in pages
                for entry in page.get("Contents", [])
                if not entry["Key"].endswith("/")
            }

    def upload(self, files: Mapping[str, Path]) -> None:
        with self._transfers("uploaded", sum(path.stat().st_size for path in files.values())) as (manager, progress):
            started = [
                manager.upload(str(path), self.bucket, self.key + name, subscribers=progress)
                for name, path in files.items()
            ]
            for transfer in started:
                transfer.result()

    def download(self, objects: Mapping[str, Object], directory: Path) -> None:
        with self._transfers("downloaded", sum(each.size for each in objects.values())) as (manager, progress):
            started = []
            for name in objects:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                started.append(
                    manager.download(self.bucket, self.key + name, str(directory / name), subscribers=progress)
                )
            for transfer in started:
                transfer.result()

    @contextmanager
    def _transfers(self, verb: str, total_bytes: int) -> Iterator[tuple[Any, list[Any]]]:
        """Files, and the parts of large ones, go in parallel. An error or a signal cancels them all."""
        with self._client() as client:
            from boto3.s3 import transfer

            config = transfer.TransferConfig(max_concurrency=_CONNECTIONS, preferred_transfer_client="classic")
            with transfer.create_transfer_manager(client, config) as manager:
                yield manager, [transfer.ProgressCallbackInvoker(_Progress(f"{self}: {verb}", total_bytes).add)]

    @contextmanager
    def _client(self) -> Iterator["S3Client"]:
        try:
            import boto3
        except ImportError as error:
            raise FatalError(f"{self} needs boto3: install Phalanx with its extra, as `pip install '.[s3]'`") from error
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
        from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

        config = Config(
            max_pool_connections=_CONNECTIONS, connect_timeout=_CONNECT_SECONDS, retries={"mode": "standard"}
        )
        try:
            yield boto3.client("s3", config=config)
        except (BotoCoreError, ClientError, RetriesExceededError, S3DownloadFailedError, OSError, ValueError) as error:
            raise FatalError(f"{self}: {error}") from error


class CachedPrefix:
    """A directory for the model as it is now. New weights get a new one, so running servers keep theirs."""

    def __init__(self, url: str, cache: Path, patterns: Collection[str]) -> None:
        self._prefix = Prefix.parse(url)
        if not (objects := self._prefix.objects()):
            raise FatalError(f"there is nothing under {self._prefix}")
        self.names = list(filter(stays_inside, objects))
        self.small_files = [name for name in objects if any(fnmatchcase(name, pattern) for pattern in patterns)]
        weights = [name for name in objects if name.endswith((".safetensors", ".gguf"))]
        self._objects = {name: objects[name] for name in self.small_files + weights if stays_inside(name)}
        if not self._objects:
            raise FatalError(f"{self._prefix} holds no model; its first object is {min(objects)}")
        self._cache = cache.absolute()

    @property
    def directory(self) -> Path:
        version = hashlib.sha256(repr((self._prefix, sorted(self._objects.items()))).encode()).hexdigest()[:32]
        return self._cache / version

    def keep_only(self, names: Collection[str]) -> None:
        """So that a change to another model under the prefix does not make this one new."""
        self._objects = {name: self._objects[name] for name in names}

    def fetch(self, names: Collection[str]) -> None:
        """Those of the files that S3 has and the directory lacks. They appear there only once all are whole."""
        if not self._missing(names):
            return
        partial = self.directory.with_suffix(".partial")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory.with_suffix(".lock")):
                shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
                try:
                    self._fetch_through(partial, self._missing(names))
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise FatalError(f"cannot keep {self._prefix} (see --huggingface-hub-cache): {error}") from error

    def _missing(self, names: Collection[str]) -> dict[str, Object]:
        return {
            name: self._objects[name]
            for name in names
            if name in self._objects and not (self.directory / name).exists()
        }

    def _fetch_through(self, partial: Path, wanted: Mapping[str, Object]) -> None:
        self._prefix.download(wanted, partial)
        if not wanted.items() <= self._prefix.objects().items():
            raise FatalError(f"{self._prefix} changed while it was being downloaded; start again")
        for name in wanted:
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).replace(self.directory / name)


class _Progress:
    """A log line for each tenth, since a container's log is no terminal."""

    def __init__(self, label: str, total_bytes: int) -> None:
        self._label, self._total_bytes = label, max(1, total_bytes)
        self._done_bytes = self._tenths = 0
        self._lock = threading.Lock()

    def add(self, num_bytes: int) -> None:
        with self._lock:
            self._done_bytes += num_bytes
            if (tenths := 10 * self._done_bytes // self._total_bytes) > self._tenths:
                self._tenths = tenths
                logger.info(f"{self._label} {10 * tenths}% of {self._total_bytes / 2**20:,.1f} MiB")

"""Finding a model's files: in a directory, in the Hugging Face cache, on the Hub, or in S3."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import WEIGHT_INDEX, weight_files
from phalanx_launcher.artifacts import s3

logger = logging.getLogger(__name__)

_HUB_SECONDS = 10
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "README.md",
    WEIGHT_INDEX,
]


def small_files(trust_remote_code: bool) -> list[str]:
    return SMALL_FILES + ["*.py"] * trust_remote_code


class Origin(NamedTuple):
    """What another host asks for, to get the same files."""

    model_id: str
    commit: str


@dataclass(frozen=True)
class ModelSource:
    model_id: str
    directory: Path
    commit: str = ""  # empty unless it is from the Hub
    cache: str | None = None
    in_s3: s3.CachedPrefix | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.model_id if self.commit or self.in_s3 else str(self.directory), self.commit)

    def fetch_weights(self) -> None:
        names = [str(path.relative_to(self.directory)) for path in weight_files(self.directory)]
        if self.in_s3:
            self.in_s3.fetch(names)
        for name in names:
            if self.commit and not (self.directory / name).exists():
                # One by one in this thread, where a signal can stop it.
                with _explained(self.model_id, self.commit), suppress(errors.RemoteEntryNotFoundError):
                    hf_hub_download(self.model_id, name, revision=self.commit, cache_dir=self.cache)
            if not (self.directory / name).exists():
                raise FatalError(f"{self.model_id} has no {name}; Phalanx reads weights only from safetensors files")


def locate(
    model_id: str, revision: str | None = None, cache: str | None = None, files: Sequence[str] = SMALL_FILES
) -> ModelSource:
    """By default, fetch all but the weights, so that a model can be refused before its gigabytes are downloaded.

    `files` are patterns, and the first is the plain name of a top-level file.
    """
    if model_id.startswith(s3.SCHEME):
        if revision is not None:
            raise FatalError(f"--revision and @REVISION are for the Hub, and {model_id} is in S3")
        in_s3 = s3.CachedPrefix(model_id, Path(cache or constants.HF_ASSETS_CACHE).expanduser() / "phalanx-s3", files)
        in_s3.fetch(in_s3.small_files)
        return ModelSource(model_id, in_s3.directory, in_s3=in_s3)
    directory = Path(model_id).expanduser()
    if directory.is_dir():
        if revision is not None:
            raise FatalError(f"--revision and @REVISION are for the Hub, and {model_id} is a directory")
        return ModelSource(model_id, directory.resolve())  # a link may point elsewhere by the next restart
    snapshot = partial(snapshot_download, model_id, allow_patterns=list(files), cache_dir=cache)
    with _explained(model_id, revision), disable_progress_bars():
        try:
            # Asked first because only this call takes a time limit.
            model_info(model_id, revision=revision, timeout=_HUB_SECONDS)
        except Exception as error:
            try:
                directory = Path(snapshot(revision=revision, local_files_only=True))
            except errors.LocalEntryNotFoundError:
                raise error from None
            logger.info(f"using the cached {model_id}, since the Hub was not reached")
        else:
            # A mirror's summary of a model can name a commit that it has no files for, so a file gives the commit.
            with suppress(errors.RemoteEntryNotFoundError):
                revision = Path(hf_hub_download(model_id, files[0], revision=revision, cache_dir=cache)).parent.name
            directory = Path(snapshot(revision=revision))
    return ModelSource(model_id, directory, directory.name, cache)


@contextmanager
def _explained(model_id: str, revision: str | None) -> Iterator[None]:
    access = "If it is private or gated, ask for access and set HF_TOKEN"
    try:
        yield
    except errors.HFValidationError as error:
        raise FatalError(f"{model_id} is neither a directory nor a Hub id of the form owner/name") from error
    except errors.GatedRepoError as error:
        raise FatalError(f"{model_id} is gated: ask for access on its Hub page, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise FatalError(f"{model_id} has no revision {revision}") from error
    except errors.RepositoryNotFoundError as error:
        raise FatalError(f"{model_id} is neither a directory nor a model on the Hub. {access}") from error
    except Exception as error:  # the library lets its HTTP client's errors through
        reason = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
        raise FatalError(f"{model_id} is not a directory or in the cache, and downloading failed: {reason}") from error

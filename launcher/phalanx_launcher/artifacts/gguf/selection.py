"""Choosing one model among the GGUF files of a repository, a directory or a prefix, by their names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.gguf.blocks import TYPE_NAMES

SUFFIX = ".gguf"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?=[-.])")
_UNSUPPORTED_TAG = re.compile(r"(UD-)?(IQ[123]_|TQ|Q1_|NVFP4|Q4_0_[48]_).*")


def first_parts(names: Collection[str]) -> list[str]:
    """One name for each model. Vision projectors and importance matrices are GGUF files too."""
    files = {name: _file_name(name).lower() for name in names if name.endswith(SUFFIX)}
    others = {name for name, file in files.items() if "mmproj" in file or ("imatrix" in file and not tag_of(name))}
    return sorted({parts_of(name)[0] for name in files.keys() - others})


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, from that of any."""
    if (match := _PART.search(name)) is None or not int(match[2]):
        return [name]
    return [_PART.sub(f"-{number:05d}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def tag_of(name: str) -> str:
    """Such as Q4_K_M. Empty if the name has none."""
    tags: list[str] = _TAG.findall(_file_name(name).upper())
    return tags[-1] if tags else ""


def choose(place: str, names: Collection[str], tag: str | None) -> list[str]:
    """The files of the model with this tag or file name, or else of the only model."""
    models = first_parts(names)
    found = [name for name in models if tag is None or tag.upper() == tag_of(name) or tag in (name, _file_name(name))]
    if not models:
        raise FatalError(f"{place} has no GGUF files, so it has no {tag}")
    if len(found) != 1:
        tags = [tag_of(name) for name in models]
        choices = (own if own and tags.count(own) == 1 else name for name, own in zip(models, tags, strict=True))
        problem = f"has no GGUF file for {tag}" if not found else "has several GGUF models"
        raise FatalError(f"{place} {problem}; give {place}:TAG with one of {', '.join(sorted(choices))}")
    if missing := [name for name in parts_of(found[0]) if name not in names]:
        raise FatalError(f"{place} lacks {missing[0]}, a part of a split GGUF file")
    return parts_of(found[0])


def refuse_by_name(name: str) -> None:
    """Spares a download that the file's header would refuse."""
    if _UNSUPPORTED_TAG.fullmatch(tag := tag_of(name)):
        raise FatalError(f"{name} is quantized as {tag}; Phalanx reads the GGUF types {', '.join(TYPE_NAMES)}")


def _file_name(name: str) -> str:
    return PurePosixPath(name).name

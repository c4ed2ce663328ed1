"""Rewrites the forms that vLLM's parser takes, and click's does not, into click's."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import click

from phalanx.internal.settings.declaration import JsonObjectType
from phalanx_launcher.config import vllm_flags

_NAMES_THE_MODEL = ("model", "model_id")


class _Word(NamedTuple):
    """An option with its values, or else one word that is left to click."""

    option: click.Option | None
    flag: str
    values: list[str]
    keys: list[str]  # as in --speculative-config.method


def respell(arguments: Sequence[str], options: Collection[click.Option]) -> tuple[list[str], list[str]]:
    """Also returns the options' names, in order and as often as they were given.

    The forms are underscores, a flag's unique beginning, several values after one flag, and --flag.key value.
    """
    words = list(_split(list(arguments), options))
    has_model = any(word.option.name in _NAMES_THE_MODEL if word.option else word.flag[:1] != "-" for word in words)
    written: list[str] = []
    names: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    for option, flag, values, keys in words:
        if option is None:
            written.append(flag)
            continue
        if len(values) > 1 and not has_model and option.name in vllm_flags.LISTS:  # or a model's id becomes a key
            instead = "repeat the flag" if option.multiple else "put commas between them"
            raise click.UsageError(
                f"{flag} has several values, of which one may be MODEL: put MODEL first, or {instead}"
            )
        if keys and values:
            _put(objects.setdefault(flag, {}), keys, values[0])
            continue
        names.append(option.name)
        values = values if option.multiple or not values else [",".join(values)]
        written += [part for value in values for part in _with_value(option, flag, value)] or [flag]
    for flag, value in objects.items():
        written[:0] = [flag, json.dumps(value)]
    spelled = {word.flag: word.option.name for word in words if word.option}
    return written, [spelled[flag] for flag in objects] + names


def takes_json(option: click.Option) -> bool:
    """Any of vLLM's flags may, since most of their values are never looked at."""
    return isinstance(option.type, JsonObjectType) or (option.name in vllm_flags.FLAGS and not option.is_flag)


def _with_value(option: click.Option, flag: str, value: str) -> list[str]:
    return [f"{flag}={value}"] if option.is_flag else [flag, value]  # click refuses the first


def _split(rest: list[str], options: Collection[click.Option]) -> Iterator[_Word]:
    by_flag = {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}
    while rest:
        word = rest.pop(0)
        head, has_value, value = word.partition("=")
        if (short := by_flag.get(word[:2])) and not short.is_flag and head.split(".")[0] not in by_flag:
            head, has_value, value = word[:2], "=", word[2:]  # as in -p80 and -O3
        flag, *keys = head.split(".")
        if word == "--":
            yield from (_Word(None, each, [], []) for each in (word, *rest))
            return
        if (option := by_flag.get(flag := _completed(flag, by_flag))) is None:
            yield _Word(None, word, [], [])
            continue
        foreign = vllm_flags.FLAGS.get(option.name)
        takes = "values" if option.name in vllm_flags.LISTS else foreign.takes if foreign else "value"
        if keys and not (takes_json(option) and takes == "value"):
            raise click.NoSuchOption(head)
        values = [value] if has_value else []
        if not has_value and not option.is_flag and rest and not (takes == "optional" and rest[0].startswith("-")):
            values.append(rest.pop(0))
            while takes == "values" and rest and not rest[0].startswith("-"):
                values.append(rest.pop(0))
        yield _Word(option, flag, values, keys)


def _completed(flag: str, known: dict[str, click.Option]) -> str:
    """Only vLLM's flags may be cut short, as in --tensor-parallel, so that a new one of ours breaks nobody."""
    if not flag.startswith("--") or (flag := flag.replace("_", "-")) in known:
        return flag
    theirs = {*vllm_flags.FLAGS, *vllm_flags.SHARED}
    matches = [each for each in known if each.startswith(flag)]
    return matches[0] if len(matches) == 1 and known[matches[0]].name in theirs else flag


def _put(target: dict[str, Any], keys: list[str], text: str) -> None:
    value: Any = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[keys[-1]] = value

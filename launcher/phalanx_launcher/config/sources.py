"""Gathers the settings that a command was given: by variables, by --config and by flags, of which the later win."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from phalanx_launcher.config import config_file, vllm_flags
from phalanx_launcher.config.config_file import GivenValue
from phalanx_launcher.config.flags import FLAG_ORDER, FOREIGN_FLAGS, all_options
from phalanx_launcher.config.foreign_flags import NoEffectError, UnsupportedError
from phalanx_launcher.config.settings import SETTINGS


@dataclass
class Gathered:
    """The messages wait, since the settings say how to log them."""

    given: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # to be set
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def gather(context: click.Context) -> Gathered:
    """Raises click.UsageError for a bad value."""
    path = context.params["config"]
    in_file = list(config_file.read(Path(path), all_options())) if path else []
    layers = [list(_from_environment(context)), in_file, list(_from_flags(context))]
    raw = {entry.name: entry.value for layer in layers for entry in layer}
    gathered = Gathered(environment=vllm_flags.environment(raw))
    for number, layer in enumerate(layers):
        overridden = {entry.name for later in layers[number + 1 :] for entry in later} & FOREIGN_FLAGS.keys()
        _apply([entry for entry in layer if entry.name not in overridden], raw, context.command.name or "", gathered)
    if "model" in raw and context.command.name in ("serve", "doctor"):
        gathered.given = vllm_flags.defaults(gathered.given) | gathered.given
    return gathered


def _from_environment(context: click.Context) -> Iterator[GivenValue]:
    for option in context.command.params:
        name, value = option.name, context.params[option.name]
        if context.get_parameter_source(name) is ParameterSource.ENVIRONMENT and (value or name in SETTINGS):
            yield GivenValue(name, value, f"{_flag(name)} (or {name.upper()})")


def _from_flags(context: click.Context) -> Iterator[GivenValue]:
    """A flag that was repeated comes as often, each time with the value that click has kept."""
    if (model := context.params.get("positional_model")) is not None:
        yield GivenValue("model", model, "MODEL")
    for name in context.meta[FLAG_ORDER]:
        yield GivenValue(name, context.params[name], _flag(name))


def _apply(layer: list[GivenValue], raw: Mapping[str, Any], command: str, gathered: Gathered) -> None:
    setters: dict[str, list[GivenValue]] = {}
    for entry in layer:
        for name, value in _as_settings(entry, raw, gathered).items():
            if not SETTINGS[name].is_for(command):
                gathered.warnings.append(f"{entry.origin} has no effect: it is not for `phalanx {command}`")
                continue
            earlier = setters.setdefault(name, [])
            if isinstance(value, tuple) and earlier:  # a flag that may be repeated
                value = tuple(dict.fromkeys((*gathered.given[name], *value)))
            elif earlier and earlier[-1].origin == entry.origin:
                gathered.warnings.append(f"{entry.origin} is given more than once, and only the last counts")
            elif earlier and value != gathered.given.get(name):
                gathered.warnings.append(f"{earlier[-1].origin} has no effect: {entry.origin} sets the same")
            earlier.append(entry)
            gathered.given[name] = value
    gathered.warnings[:] = dict.fromkeys(gathered.warnings)


def _as_settings(entry: GivenValue, raw: Mapping[str, Any], gathered: Gathered) -> dict[str, Any]:
    if entry.name in SETTINGS:
        return {entry.name: entry.value}
    try:
        texts = FOREIGN_FLAGS[entry.name].translate(entry.value, raw)
        return {name: SETTINGS[name].parse(text) for name, text in texts.items() if text is not None}
    except NoEffectError as reason:
        gathered.warnings.append(f"{entry.origin} has no effect: {reason}")
    except UnsupportedError as reason:
        gathered.refusals.append(f"{entry.origin} is not supported: {reason}")
    except (ValueError, click.BadParameter) as error:
        raise click.UsageError(f"{entry.origin}: {error}") from error
    return {}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

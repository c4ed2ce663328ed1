"""The settings as command-line options, grouped help, and a page of the manual."""

import os
from collections.abc import Mapping
from typing import Any

import click

from phalanx.internal.settings.declaration import Section
from phalanx_launcher.config import tgi_flags
from phalanx_launcher.config.settings import SETTINGS, Given, Setting

_PREAMBLE = """# Settings

Give a setting as a flag or as an environment variable. If both are given, the flag wins.

```sh
MAX_BATCH_SIZE=64 phalanx serve --model-id openai-community/gpt2 --port 8080
```

`phalanx serve` takes all of these, and `router`, `shard` and `doctor` take those that concern them. A variable that
Kubernetes injects for a service (`tcp://...`) is ignored.
`make docs` writes this page from `proto/phalanx/internal/settings/`.
"""

_UNBROKEN = "\N{NON-BREAKING HYPHEN}"  # or a flag that a help text names may be split over two lines


class _SettingOption(click.Option):
    def __init__(self, setting: Setting) -> None:
        super().__init__(
            [setting.name, *setting.flags],
            type=setting.type,
            default=setting.default,
            is_flag=setting.type is click.BOOL,
            multiple=isinstance(setting.default, tuple),
            envvar=setting.environment_names,
        )
        self.setting = setting

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # For a service named prometheus, Kubernetes gives every pod PROMETHEUS_PORT=tcp://10.0.0.1:9090.
        values = (os.environ.get(name) for name in self.setting.environment_names)
        return next((value for value in values if value and not value.startswith(("tcp://", "udp://"))), None)

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        setting = self.setting
        details = f"{_values_of(setting)}default: {_default_of(setting)}; env: {_environment_of(setting)}"
        text = f"{setting.declared.help} [{details}]"
        return ", ".join(setting.flags) + ("" if self.is_flag else f" {_placeholder_of(setting)}"), text


class SettingsCommand(click.Command):
    """A command that takes every setting which names it."""

    def __init__(self, name: str, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self.params += [_SettingOption(setting) for setting in SETTINGS.values() if name in setting.declared.commands]
        if name == "serve":
            self.params += tgi_flags.options()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.params if isinstance(param, _SettingOption)]
        for section in Section:
            if records := [each.get_help_record(ctx) for each in options if each.setting.declared.section is section]:
                with formatter.section(section.value):
                    formatter.write_dl([(flags, text.replace("-", _UNBROKEN)) for flags, text in records], col_max=28)
        formatter.buffer = [text.replace(_UNBROKEN, "-") for text in formatter.buffer]


def given_values(context: click.Context, parsed: Mapping[str, Any]) -> Given:
    """Those from a flag or a variable."""
    default = click.core.ParameterSource.DEFAULT
    return {name: value for name, value in parsed.items() if context.get_parameter_source(name) != default}


def settings_as_markdown() -> str:
    """docs/settings.md, which `make docs` rewrites."""
    lines = [_PREAMBLE]
    for section in Section:
        lines += [f"## {section.value}", "", "| Flag | Environment | Default | Meaning |", "|---|---|---|---|"]
        for setting in (each for each in SETTINGS.values() if each.declared.section is section):
            flags = ", ".join(f"`{flag}`" for flag in setting.flags)
            commands = setting.declared.commands
            only = "" if "serve" in commands else f" Only for `phalanx {commands[0]}`."
            values = f" One of {_values_of(setting)[:-2]}." if _values_of(setting) else ""
            meaning = f"{setting.declared.help}{values}{only}"
            lines.append(f"| {flags} | {_environment_of(setting)} | {_default_of(setting)} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def _placeholder_of(setting: Setting) -> str:
    if isinstance(setting.type, click.Choice):
        return "CHOICE"
    return {"text": "TEXT", "sizes": "N,...", "number": "NUMBER"}.get(setting.type.name, "N")


def _values_of(setting: Setting) -> str:
    return ", ".join(setting.type.choices) + "; " if isinstance(setting.type, click.Choice) else ""


def _default_of(setting: Setting) -> str:
    return setting.declared.unset or ("off" if setting.default is False else str(setting.default))


def _environment_of(setting: Setting) -> str:
    return ", ".join(setting.environment_names)


if __name__ == "__main__":
    print(settings_as_markdown(), end="")

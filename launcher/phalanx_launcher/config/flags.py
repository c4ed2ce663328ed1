"""The table of settings as command-line options, grouped help, and a page of the manual."""

import os
from typing import Any

import click

from phalanx_launcher.config import tgi_flags
from phalanx_launcher.config.settings import SETTINGS, Setting

_PREAMBLE = """# Settings

`phalanx serve` takes all of these; `router`, `shard` and `doctor` take those that concern them. A flag beats
its environment variable. Values that Kubernetes injects for services (`tcp://...`) are not taken for settings.
`make docs` writes this page from `launcher/phalanx_launcher/settings.py`.
"""

_UNBROKEN = "\N{NON-BREAKING HYPHEN}"  # or a flag that a help text names may be split over two lines


class _SettingOption(click.Option):
    def __init__(self, setting: Setting, section: str) -> None:
        super().__init__(
            [setting.name, *setting.flags],
            type=setting.type,
            default=setting.default,
            is_flag=setting.type is click.BOOL,
            multiple=isinstance(setting.default, tuple),
            envvar=setting.environment_names,
        )
        self.setting = setting
        self.section = section

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # For a service named prometheus, Kubernetes gives every pod PROMETHEUS_PORT=tcp://10.0.0.1:9090.
        values = (os.environ.get(name) for name in self.setting.environment_names)
        return next((value for value in values if value and not value.startswith(("tcp://", "udp://"))), None)

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        setting = self.setting
        text = f"{setting.help} [{_values_of(setting)}default: {_default_of(setting)}; env: {_environment_of(setting)}]"
        return ", ".join(setting.flags) + ("" if self.is_flag else f" {_placeholder_of(setting)}"), text


class SettingsCommand(click.Command):
    """A command that takes every setting which names it."""

    def __init__(self, name: str, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self.params += [
            _SettingOption(setting, section)
            for section, settings in SETTINGS.items()
            for setting in settings
            if name in setting.commands.split()
        ]
        if name == "serve":
            self.params += tgi_flags.options()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.params if isinstance(param, _SettingOption)]
        for section in SETTINGS:
            if records := [option.get_help_record(ctx) for option in options if option.section == section]:
                with formatter.section(section):
                    formatter.write_dl([(flags, text.replace("-", _UNBROKEN)) for flags, text in records], col_max=28)
        formatter.buffer = [text.replace(_UNBROKEN, "-") for text in formatter.buffer]


def settings_as_markdown() -> str:
    """docs/settings.md, which `make docs` rewrites."""
    lines = [_PREAMBLE]
    for section, settings in SETTINGS.items():
        lines += [f"## {section}", "", "| Flag | Environment | Default | Meaning |", "|---|---|---|---|"]
        for setting in settings:
            flags = ", ".join(f"`{flag}`" for flag in setting.flags)
            only = "" if "serve" in setting.commands else f" Only for `phalanx {setting.commands}`."
            values = f" One of {_values_of(setting)[:-2]}." if _values_of(setting) else ""
            lines.append(
                f"| {flags} | {_environment_of(setting)} | {_default_of(setting)} | {setting.help}{values}{only} |"
            )
        lines.append("")
    return "\n".join(lines)


def _placeholder_of(setting: Setting) -> str:
    if isinstance(setting.type, click.Choice):
        return "CHOICE"
    return {"text": "TEXT", "sizes": "N,...", "number": "NUMBER"}.get(setting.type.name, "N")


def _values_of(setting: Setting) -> str:
    return ", ".join(setting.type.choices) + "; " if isinstance(setting.type, click.Choice) else ""


def _default_of(setting: Setting) -> str:
    return setting.unset or ("off" if setting.default is False else str(setting.default))


def _environment_of(setting: Setting) -> str:
    return ", ".join(setting.environment_names)


if __name__ == "__main__":
    print(settings_as_markdown(), end="")

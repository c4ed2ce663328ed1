"""Options from flat keywords, as a command line has them."""

from dataclasses import fields

from phalanx_launcher.config.settings import SETTINGS


def options(kind, **values):
    """Leaves out what is another class's setting. A name that is nobody's is an error."""
    own = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in values.items() if name in own or name not in SETTINGS})


def flat(settings):
    """The values of a server with at most one language model, by name."""
    parts = [settings.server, settings.telemetry, settings.repository, *settings.language_models]
    return {name: value for part in parts if part for name, value in vars(part).items()}

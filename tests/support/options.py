from phalanx_launcher.config.settings import REQUESTS_PER_REPLICA, SETTINGS, options_from

DEFAULTS = {setting.name: setting.default for settings in SETTINGS.values() for setting in settings}


def options(kind, **values):
    return options_from(
        kind, DEFAULTS | {"tokenizer_path": None, "max_concurrent_requests": REQUESTS_PER_REPLICA} | values
    )

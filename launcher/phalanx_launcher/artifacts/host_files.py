"""Getting, on a host of a cluster, the same model and adapters that the launcher found on its own."""

from collections.abc import Sequence
from pathlib import Path

from phalanx import __version__
from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.adapters import ADAPTER_FILES
from phalanx_launcher.artifacts.download import ModelSource, Origin, locate, small_files
from phalanx_launcher.config.settings import Values


def fetch_on_this_host(values: Values) -> Values:
    """Returns the values with this host's paths in place of the launcher's."""
    if values["version"] != __version__:
        raise FatalError(f"this host has Phalanx {__version__}, and the launcher {values['version']}")

    def find(launchers_path: str, files: Sequence[str]) -> ModelSource:
        origin = Origin(*values["origins"][launchers_path])
        if origin.model_id == launchers_path and not Path(launchers_path).is_dir():
            raise FatalError(f"this host has no directory {launchers_path}; every host needs its own copy there")
        source = locate(origin.model_id, origin.commit or None, values["huggingface_hub_cache"], files)
        if source.in_s3 and source.directory.name != Path(launchers_path).name:
            raise FatalError(f"{origin.model_id} has changed since the server started")
        return source

    model = find(values["model_path"], small_files(values["trust_remote_code"]))
    model.fetch_weights()
    adapters = [(name, str(find(path, ADAPTER_FILES).directory)) for name, path in values["lora_adapters"]]
    return {**values, "model_path": str(model.directory), "lora_adapters": adapters}

"""Getting, on a host of a cluster, the same model and adapters that the launcher found on its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.adapters import ADAPTER_FILES
from phalanx_launcher.artifacts.download import ModelSource, Origin, locate, small_files
from phalanx_shard.options import ShardOptions


def fetch_on_this_host(options: ShardOptions, origins: Mapping[str, tuple[str, str]]) -> ShardOptions:
    """Returns the options with this host's paths in place of the launcher's."""

    def find(launchers_path: Path, files: Sequence[str]) -> ModelSource:
        origin = Origin(*origins[str(launchers_path)])
        if origin.model_id == str(launchers_path) and not launchers_path.is_dir():
            raise FatalError(f"this host has no directory {launchers_path}; every host needs its own copy there")
        if origin.model_id.startswith("/") and not Path(origin.model_id).exists():
            raise FatalError(f"this host has no file {origin.model_id}; every host needs its own copy there")
        source = locate(origin.model_id, origin.commit or None, options.huggingface_hub_cache, files)
        if source.in_s3 and source.directory.name != launchers_path.name:
            raise FatalError(f"{origin.model_id} has changed since the server started")
        if source.gguf_files and source.directory.name != launchers_path.name:
            raise FatalError(f"this host's {origin.model_id} is not the file that the server started with")
        return source

    def fetch_model(launchers_path: Path) -> Path:
        model = find(launchers_path, small_files(options.trust_remote_code))
        model.fetch_weights()
        return model.directory

    model_path = fetch_model(options.model_path)
    draft_path = fetch_model(options.draft_path) if options.draft_path and options.rank == 0 else None
    adapters = [(name, find(path, ADAPTER_FILES).directory) for name, path in options.adapters]
    return replace(options, model_path=model_path, draft_path=draft_path, adapters=adapters)

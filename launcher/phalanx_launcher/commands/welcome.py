"""What a server says when it is ready."""

import logging
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from phalanx_launcher.config.settings import Values
from phalanx_router.serving.ports import host_and_port

if TYPE_CHECKING:
    from phalanx_router.lifecycle.registry import Registry
    from phalanx_router.tensor_models.tensor_model import TensorModel

logger = logging.getLogger(__name__)

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def announce(values: Values, registry: "Registry", ports: dict[str, int]) -> None:
    info, fields = next((model.info for model in registry), None), dict[str, object](ports)
    if info is not None:
        limits = {"max_total_tokens": info.max_total_tokens, "max_batch_total_tokens": info.max_batch_total_tokens}
        fields = {"model": info.model, **ports, **limits}
    logger.info("ready", extra=fields)
    if values["json_output"]:
        return
    host = _LOOPBACK_OF_WILDCARD.get(values["hostname"]) or values["hostname"]
    has_tls, address = values["tls_cert"] or values["ssl_dir"], host_and_port(host, ports["grpc_port"])
    url = f"{'https' if has_tls else 'http'}://{host_and_port(host, ports['port'])}"
    if registry.tensors.is_open:
        print(f"\nServing {values['model_repository']} at {url}, and by gRPC at {address}:\n")
        lines = [f"    {model.name}: {_state_of(model)}" for model in registry.tensors]
        print("\n".join(lines) or "    It has no models yet. One is a file such as NAME/1/model.onnx.")
        print(f"\n{url}/models has their status, and {url}/v2/models/NAME their inputs and outputs.", flush=True)
    if info is not None:
        prompt = "Why is the sky blue?" if info.has_chat_template else "Once upon a time"
        command = [_program(), "generate", prompt, "--address", address]
        command += ["--tls"] * bool(has_tls) + ["--api-key", "YOUR-KEY"] * bool(values["api_key"])
        print(f"\nServing {info.model} at {url}. Open {url}/playground, or in another terminal try:")
        print(f"\n    {shlex.join(command)}\n", flush=True)


def _state_of(model: "TensorModel") -> str:
    return f"version {model.default.number}" if model.default else f"NOT SERVED, {model.problem}"


def _program() -> str:
    """The other terminal will not have this one's virtual environment activated."""
    script = Path(sysconfig.get_path("scripts")) / "phalanx"
    return str(script) if script.exists() else shutil.which("phalanx") or "phalanx"

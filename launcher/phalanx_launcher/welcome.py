"""What a server says when it is ready."""

import logging
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from phalanx_launcher.settings import Values
from phalanx_router.ports import host_and_port

if TYPE_CHECKING:
    from phalanx_router.model import ModelInfo

logger = logging.getLogger(__name__)

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def announce(values: Values, info: "ModelInfo", ports: dict[str, int]) -> None:
    limits = {"max_total_tokens": info.max_total_tokens, "max_batch_total_tokens": info.max_batch_total_tokens}
    logger.info("ready", extra={"model": info.model, **ports, **limits})
    if values["json_output"]:
        return
    host = _LOOPBACK_OF_WILDCARD.get(values["hostname"]) or values["hostname"]
    prompt = "Why is the sky blue?" if info.has_chat_template else "Once upon a time"
    command = [_program(), "generate", prompt, "--address", host_and_port(host, ports["grpc_port"])]
    has_tls = values["tls_cert"] or values["ssl_dir"]
    command += ["--tls"] * bool(has_tls) + ["--api-key", "YOUR-KEY"] * bool(values["api_key"])
    url = f"{'https' if has_tls else 'http'}://{host_and_port(host, ports['port'])}"
    print(f"\nServing {info.model} at {url}. Open {url}/playground, or in another terminal try:")
    print(f"\n    {shlex.join(command)}\n", flush=True)


def _program() -> str:
    """The other terminal will not have this one's virtual environment activated."""
    script = Path(sysconfig.get_path("scripts")) / "phalanx"
    return str(script) if script.exists() else shutil.which("phalanx") or "phalanx"

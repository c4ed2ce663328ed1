"""Exporting spans over OTLP. The SDK itself reads the standard OTEL_* variables."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from phalanx import __version__
from phalanx.internal.errors import FatalError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_TRACES_PATH = "/v1/traces"
_HTTP_PORT = 4318
# How long a collector that is down may hold up a process that is leaving.
_FLUSH_SECONDS = 2.0


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def find_destination(endpoint: str | None) -> tuple[str, str | None] | None:
    """The protocol and the URL, which is None where the exporter is to find it in the environment."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER")
    target = endpoint or _variable("ENDPOINT")
    if exporter == "none" or not (target or exporter == "otlp"):
        return None
    url = urlsplit(target if target and "://" in target else f"http://{target or 'localhost'}")
    try:
        looks_like_http = url.port == _HTTP_PORT or url.path.endswith(_TRACES_PATH)
    except ValueError as error:
        raise FatalError(f"the OTLP endpoint {target} has no valid port") from error
    if url.scheme not in ("http", "https") or not url.hostname:
        raise FatalError(f"the OTLP endpoint {target} must be HOST:PORT or an http or https URL")
    protocol = _variable("PROTOCOL") or ("http/protobuf" if looks_like_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise FatalError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol}")
    if protocol != "grpc" and not url.path.endswith(_TRACES_PATH):
        url = url._replace(path=url.path.rstrip("/") + _TRACES_PATH)
    return protocol, url.geturl() if endpoint else None


def configure(role: str, endpoint: str | None, service_name: str | None) -> Callable[[], None]:
    """Returns a function that sends the remaining spans."""
    if (destination := find_destination(endpoint)) is None:
        return lambda: None
    # Imported here, since most starts need none of it.
    from opentelemetry import trace
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": f"phalanx.{role}", "service.version": __version__})
    chosen = Resource({"service.name": service_name} if service_name else {})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()).merge(chosen), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(_exporter(*destination)))
    trace.set_tracer_provider(provider)

    def flush() -> None:
        thread = threading.Thread(target=provider.shutdown, daemon=True)
        thread.start()
        thread.join(_FLUSH_SECONDS)

    return flush


def _exporter(protocol: str, url: str | None) -> "SpanExporter":
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(url)

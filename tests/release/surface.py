"""The public surface of this checkout, as one line per fact. `make record-release` writes it to `records/VERSION.txt`.

A fact is something that a user's program may rely on. Adding to the surface only ever adds facts, so a release is
kept for as long as its record is a subset of the present lines.
"""

import inspect
import json
import re
import sys
import tempfile
import typing
from importlib.metadata import entry_points
from pathlib import Path

import click
import httpx
from fastapi.routing import iter_route_contexts
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import phalanx
from phalanx.internal import jetstream_pb2, kserve_pb2, tfserving_pb2
from phalanx.internal.tensors import DTYPES, FORMAT_OF_FILE
from phalanx.v1 import generation_pb2
from phalanx_launcher.config import model_store
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.options import RouterOptions
from phalanx_router.serving.auth import ApiKeys
from phalanx_router.serving.http_app import new_app
from phalanx_router.serving.protocols import PROTOCOLS
from phalanx_router.tensor_models.config import CONFIG_FILE, TensorModelConfig
from tests.support import checkpoints, tensor_models
from tests.support.servers import Server

RECORDS = Path(__file__).parent / "records"
_LIBRARY_METRICS = ("python_", "process_")


def commands(command=None, path="phalanx"):
    command = command or entry_points(group="console_scripts")["phalanx"].load()
    yield f"command {path}"
    for param in command.params:
        for flag in param.opts:
            yield f"flag {path} {flag} {'switch' if getattr(param, 'is_flag', False) else 'value'}"
        name, variables = param.opts[0], param.envvar or []
        for variable in [variables] if isinstance(variables, str) else variables:
            yield f"variable {path} {variable} is {name}"
        for choice in param.type.choices if isinstance(param.type, click.Choice) else ():
            yield f"flag {path} {name} takes {choice}"
        if param.multiple:
            yield f"flag {path} {name} repeats"
        if isinstance(param.default, str | int | float):
            yield f"flag {path} {name} defaults to {param.default}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def container_settings():
    yield from (f"variable container {name} is {key}" for name, key in model_store._VARIABLES.items())
    yield from (f"property {key}" for key in (*model_store._MEANINGS, *model_store._OLDER_KEYS))


def routes():
    app = new_app(Registry(), ApiKeys([]), RouterOptions())
    for route in iter_route_contexts(app.routes):
        yield from (f"route {method} {re.sub(r'{[^}]*}', '{}', route.path)}" for method in route.methods)
    spec = app.openapi()
    for path, methods in spec["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            yield from _fields(f"body {re.sub(r'{[^}]*}', '{}', path)} ", schema, spec["components"]["schemas"])
    for service, methods in PROTOCOLS.grpc_services(Registry(), RouterOptions()).items():
        for name, handler in methods.items():
            yield f"rpc {service}/{name} streams {handler.request_streaming} {handler.response_streaming}"


def _fields(place, schema, definitions):
    """What a JSON schema accepts. The names of its definitions are left out, since no caller sends them."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    for choice in schema.get("anyOf", ()):
        yield from _fields(place, choice, definitions)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        yield f"{place} takes {json.dumps(value)}"
    if "type" in schema:
        yield f"{place} is {schema['type']}"
    if schema.get("default") is not None and not isinstance(schema["default"], dict):
        yield f"{place} defaults to {json.dumps(schema['default'])}"
    for name, inner in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            yield f"{place}.{name} is optional"
        yield from _fields(f"{place}.{name}", inner, definitions)
    for key, mark in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from _fields(place + mark, schema[key], definitions)


def protos():
    for module in (generation_pb2, jetstream_pb2, kserve_pb2, tfserving_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        yield from _declarations(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                streams = f"streams {method.client_streaming} {method.server_streaming}"
                yield f"rpc {file.package}.{service.name}/{method.name} {streams}"
                yield f"rpc {file.package}.{service.name}/{method.name} {method.input_type} {method.output_type}"


def _declarations(scope, messages, enums):
    for enum in enums:
        yield from (f"proto {scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type)
            label = "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional
            yield f"proto {scope}.{message.name}.{field.name} = {field.number} {label}{kind}"
        yield from _declarations(f"{scope}.{message.name}", message.nested_type, message.enum_type)


def python_client():
    for name in phalanx.__all__:
        yield f"python {name}"
        if typing.is_typeddict(value := getattr(phalanx, name)):
            yield from (f"python {name} key {key}" for key in value.__annotations__)
        elif inspect.isclass(value):
            for method, function in vars(value).items():
                if inspect.isfunction(function) and not re.match("_[^_]", method):
                    yield f"python {name}.{method}"
                    for index, each in enumerate(inspect.signature(function).parameters.values()):
                        if each.kind is each.POSITIONAL_OR_KEYWORD:
                            yield f"python {name}.{method} argument {index} is {each.name}"
                        yield f"python {name}.{method} takes {each.name}"
                        if each.default is not each.empty:
                            yield f"python {name}.{method} {each.name} defaults to {each.default!r}"


def repository():
    yield from (f"repository NAME/VERSION/{file}" for file in FORMAT_OF_FILE)
    yield from (f"repository dtype {name}" for name in DTYPES)
    schema = TensorModelConfig.model_json_schema()
    yield from _fields(f"repository NAME/{CONFIG_FILE} ", schema, schema["$defs"])


def metrics():
    """With exactly their labels, since one more would stop a query's two sides from matching."""
    with tempfile.TemporaryDirectory() as directory:
        (model := Path(directory, "model")).mkdir()
        tensor_models.write_scale(Path(directory, "repository/scale/1"), 1)
        flags = ["--model-id", checkpoints.write_llama(model), "--model-repository", Path(directory, "repository")]
        with Server(*flags, "--api-key", "key") as server, httpx.Client(base_url=server.url) as http:
            server.client.generate("a", max_new_tokens=3, ignore_eos=True)
            http.post("/v1/models/scale:predict", json={"instances": [[1, 2, 3]]}, headers=server.headers)
            http.get("/info")  # without the key
            text = server.metrics_text()
    for family in text_string_to_metric_families(text):
        for sample in () if family.name.startswith(_LIBRARY_METRICS) else family.samples:
            yield f"metric {family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"


PARTS = (commands, container_settings, routes, protos, python_client, repository, metrics)


def facts():
    return {fact for part in PARTS for fact in part()}


if __name__ == "__main__":
    if (record := RECORDS / f"{phalanx.__version__}.txt").exists():
        sys.exit(f"{record} is a release already; raise the version in proto/phalanx/_version.py first")
    record.write_text("".join(f"{fact}\n" for fact in sorted(facts())))

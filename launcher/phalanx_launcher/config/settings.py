"""Every setting, declared once. Its flag, its environment name and its line in the docs follow from here."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import click

Values = Mapping[str, Any]  # by setting name; all of them can be written as JSON
Options = TypeVar("Options")

REQUESTS_PER_REPLICA = 128


@dataclass(frozen=True)
class Setting:
    name: str
    type: "click.ParamType[Any, Any]"
    default: Any
    commands: str
    help: str
    unset: str = ""  # what a default of None means
    aliases: tuple[str, ...] = ()
    environment: str = ""  # if the name in capitals is taken
    short: str = ""

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in (self.name, *self.aliases)] + self.short.split()

    @property
    def environment_names(self) -> list[str]:
        return [self.environment or self.name.upper(), *(alias.upper() for alias in self.aliases)]


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _LogLevel(click.Choice[str]):
    """Also reads TGI's filters, such as "warn,text_generation_router=debug", for their overall level."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        level = next((part.strip() for part in value.lower().split(",") if "=" not in part), "info")
        return super().convert({"warn": "warning", "trace": "debug"}.get(level, level), param, ctx)


class _Origin(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not re.fullmatch(r"\*|[\w+-]+://[^/,\s]+/?", value):
            self.fail(f"{value} is neither * nor an origin such as https://example.com.", param, ctx)
        return value.removesuffix("/")


class _Unsplit(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # not at spaces, which a path may have


class _Sizes(click.types.StringParamType):
    name = "sizes"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", value):
            self.fail(f"{value} is neither 0 nor sizes below 10000 such as 1,2,4,8.", param, ctx)
        return sorted({int(size) for size in value.split(",")} - {0})


def _one_of(*choices: str) -> "click.ParamType[Any, Any]":
    return click.Choice(choices, case_sensitive=False)


_TEXT, _SWITCH, _PORT = click.STRING, click.BOOL, click.IntRange(0, 65535)
_POSITIVE, _NATURAL = click.IntRange(min=1), click.IntRange(min=0)
_SHARD, _ROUTER, _ALL = "serve shard doctor", "serve router", "serve router shard doctor"
_SERVING = "serve router shard"

# fmt: off
SETTINGS: dict[str, list[Setting]] = {
    "Model": [
        Setting("model_id", _TEXT, "HuggingFaceTB/SmolLM2-135M-Instruct", _SHARD,
                "A model on the Hugging Face Hub, or a directory or s3:// prefix with config.json and safetensors "
                "weights."),
        Setting("model_store", _TEXT, None, "serve doctor",
                "A directory with a model or a serving.properties, as in DJL Serving's and SageMaker's containers. "
                "Their variables are then read too.", unset="none", short="-s"),
        Setting("revision", _TEXT, None, _SHARD, "The model's branch, tag or commit on the Hub.", unset="main"),
        Setting("trust_remote_code", _SWITCH, False, _SHARD,
                "Run the Python code in a checkpoint, if its architecture is not built in."),
        Setting("tokenizer_name", _TEXT, None, _ROUTER,
                "A Hub model or directory to take the tokenizer and chat template from.", unset="the model's own"),
        Setting("tokenizer_config_path", _TEXT, None, _ROUTER,
                "A tokenizer_config.json, with its chat template, to use in place of the model's.",
                unset="the model's own"),
        Setting("chat_template", _TEXT, None, _ROUTER, "A Jinja file to use as the chat template.",
                unset="the tokenizer's own"),
        Setting("served_model_name", _TEXT, None, _ROUTER,
                "Names for the model besides its id, with commas between. Replies use the first.",
                unset="the model's id"),
        Setting("huggingface_hub_cache", _TEXT, None, _ALL, "The directory that downloads are kept in.",
                unset="the Hugging Face cache"),
        Setting("dtype", _one_of("auto", "float32", "float16", "bfloat16"), "auto", _SHARD,
                "The type that weights are held in; auto is the checkpoint's."),
        Setting("quantize", _one_of("int8"), None, _SHARD, "Round the weights to 8 bits while loading.", unset="none"),
        Setting("lora_adapters", _Unsplit(), (), _SHARD,
                "PEFT adapters that requests can choose, with commas between. Each is NAME=ID_OR_DIRECTORY, or only "
                "the id, which is then its name. An id may end in @REVISION. May be repeated.", unset="none"),
    ],
    "Shards": [
        Setting("num_shard", _POSITIVE, None, _SHARD,
                "How many tensor-parallel shards hold the model, up to its number of attention heads.",
                unset="the visible GPUs, shared evenly among the replicas, or 1"),
        Setting("sharded", _one_of("true", "false"), None, _SHARD, "Insist on several shards, or on one.",
                unset="either"),
        Setting("rank", _NATURAL, 0, "shard", "Which of the shards this one is."),
        Setting("device", _one_of("auto", "cpu", "cuda"), "auto", _SHARD,
                "Where shards and tensor models run; auto is cuda if a GPU is visible."),
        Setting("kernels", _one_of("auto", "tuned", "reference"), "auto", _SHARD,
                "The reference kernels are plain torch. auto is the tuned ones if they pass the self-check at start; "
                "tuned makes a failed check fatal."),
        Setting("disable_custom_kernels", _SWITCH, False, _SHARD, "The same as --kernels reference."),
        Setting("cuda_memory_fraction", _Number(0, 1, min_open=True), 1.0, _SHARD,
                "The share of each GPU's memory that its shard may take."),
        Setting("cuda_graphs", _Sizes(), None, _SHARD,
                "The batch sizes to record CUDA graphs for, with commas between; 0 is none.",
                unset="1, 2, 4, 8 and on to the largest decode step, or 512"),
        Setting("compute_dtype", _one_of("auto", "float32", "bfloat16"), "auto", _SHARD,
                "What matrix products multiply. On a CPU, auto is bfloat16 if the weights are, the processor is "
                "faster at it, and --kv-cache-dtype is auto; otherwise float32. On a GPU it is --dtype."),
        Setting("kv_cache_dtype", _one_of("auto", "float32", "float16"), "auto", _SHARD,
                "The type of cached keys and values; auto is --compute-dtype."),
        Setting("shard_threads", _POSITIVE, None, _SHARD, "Compute threads per shard.",
                unset="the usable cores, shared evenly"),
        Setting("shard_uds_path", _TEXT, None, "serve shard",
                "Shard RANK listens on the Unix socket at this path plus -RANK.",
                unset="in a new private directory; `shard` requires it"),
        Setting("master_shard_uds_path", _Unsplit(), (), "router",
                "The socket of shard 0, with its -0. May be repeated, once for each replica.", unset="required"),
    ],
    "Replicas": [
        Setting("num_replicas", _POSITIVE, 1, "serve",
                "How many groups of shards serve the model, each on GPUs or cores of its own. SIGHUP restarts them "
                "one at a time."),
        Setting("replica_routing", _one_of("prefix", "round-robin"), "prefix", _ROUTER,
                "With prefix, a request goes to the replica that has most of its prompt cached, unless that one is "
                "much busier."),
        Setting("ray_address", _TEXT, None, "serve",
                "Run the shards in the Ray cluster whose head is at this HOST:PORT, or at Ray's own choice with auto. "
                "--num-shard and --shard-threads then default to 1.", unset="none, and shards run on this host",
                environment="PHALANX_RAY_ADDRESS"),  # KubeRay sets RAY_ADDRESS in every pod
    ],
    "Tensor models": [
        Setting("model_repository", _TEXT, None, "serve",
                "A directory of NAME/VERSION/ with model.pt2, model.onnx or model.pt, all of which are served. A "
                "language model is then served only if --model-id or --model-store is given.", unset="none"),
        Setting("repository_poll_interval", _Number(min=0), 2.0, "serve",
                "Seconds between looks at the repository; 0 is only at start. A change has to last for two looks."),
        Setting("model_management", _SWITCH, False, "serve",
                "Let callers load and unload the repository's models, with POST /models and DELETE /models/NAME."),
    ],
    "Listening": [
        Setting("hostname", _TEXT, "127.0.0.1", _ROUTER, "The address to listen on; 0.0.0.0 is all of them.",
                environment="PHALANX_HOSTNAME"),
        Setting("port", _PORT, 3000, _ROUTER,
                "The HTTP port; 0 picks a free one. With --model-store the default is 8080.", short="-p"),
        Setting("grpc_port", _PORT, 50051, _ROUTER, "The gRPC port; 0 picks a free one."),
        Setting("grpc_gzip", _SWITCH, False, _ROUTER,
                "Compress gRPC replies for callers that accept gzip. Compressed requests are always taken."),
        Setting("prometheus_port", _PORT, None, _ROUTER,
                "A port that serves only metrics and probes; 0 picks a free one.", unset="none"),
        Setting("dialect", _one_of("tgi", "djl", "djl-tgi", "jetstream"), "tgi", _ROUTER,
                "Whose answers POST /invocations and GET / give; djl-tgi is DJL Serving with tgi_compat. With "
                "--model-store the default is djl."),
        Setting("cors_allow_origin", _Origin(), (), _ROUTER,
                "An origin whose pages may call the HTTP API, or * for all. May be repeated.", unset="none"),
    ],
    "Access": [
        Setting("api_key", _TEXT, (), _ROUTER,
                "A key that callers must send as a bearer token, for all but the probes. May be repeated.",
                unset="none, and anyone may call"),
        Setting("api_key_file", _TEXT, None, _ROUTER, "A file with more keys, one per line; # starts a comment line.",
                unset="none"),
        Setting("tls_cert", _TEXT, None, _ROUTER, "A PEM certificate with its chain. All ports then speak only TLS.",
                unset="none"),
        Setting("tls_key", _TEXT, None, _ROUTER, "The certificate's PEM key, not encrypted.", unset="none"),
        Setting("tls_client_ca", _TEXT, None, _ROUTER,
                "PEM authorities, one of which must have signed each caller's certificate.", unset="none"),
        Setting("ssl_dir", _TEXT, None, _ROUTER,
                "Mutual TLS from server.key, server.crt and server.chain in this directory. The last two also vouch "
                "for callers.", unset="none"),
    ],
    "Limits on requests": [
        Setting("max_concurrent_requests", _POSITIVE, None, _ROUTER,
                "Requests queued or running, counting each answer of one. More are refused at once.",
                unset=f"{REQUESTS_PER_REPLICA} per replica"),
        Setting("max_queued_tokens", _POSITIVE, 1 << 21, _ROUTER,
                "Prompt tokens that may wait in the queue. Requests that would add more are refused at once."),
        Setting("max_queue_time", _Number(min=0, min_open=True), 600.0, _ROUTER,
                "Seconds that a request may wait for its first step before it is refused."),
        Setting("max_input_length", _POSITIVE, None, _ROUTER, "The most tokens in a prompt.",
                unset="--max-total-tokens less 1", aliases=("max_input_tokens",)),
        Setting("max_total_tokens", click.IntRange(min=2), None, _ALL, "The most tokens in a prompt and its answer.",
                unset="what the model and the cache allow"),
        Setting("max_best_of", _POSITIVE, 2, _ROUTER, "The largest best_of."),
        Setting("max_client_batch_size", _POSITIVE, 128, _ROUTER,
                "The most answers in a request: its prompts times n."),
        Setting("max_stop_sequences", _NATURAL, 32, _ROUTER, "The most stop strings in a request."),
        Setting("max_top_n_tokens", _NATURAL, 20, _ROUTER, "The most alternatives that can be asked for per token."),
        Setting("payload_limit", click.IntRange(1, 2**31 - 1), 4 << 20, _ROUTER,
                "The most bytes in a request, and in its tensors. With --model-repository the default is 32 MiB."),
        Setting("disable_grammar_support", _SWITCH, False, _ROUTER, "Refuse structured output and forced tool calls."),
        Setting("validation_workers", _POSITIVE, 2, _ROUTER,
                "Threads that check and tokenize requests, and processes that try out grammars."),
    ],
    "Batching": [
        Setting("max_batch_size", _POSITIVE, 256, _ALL, "The most sequences that run at once on a replica."),
        Setting("max_batch_prefill_tokens", _POSITIVE, None, _ALL,
                "The most prompt tokens in a step. Longer prompts are computed in chunks.",
                unset="96 on a CPU, 8192 on a GPU"),
        Setting("max_batch_total_tokens", click.IntRange(min=2), None, _ALL,
                "How many tokens a replica's KV cache holds.",
                unset="half of free memory, or what the worst step leaves of a GPU's"),
        Setting("max_waiting_tokens", _NATURAL, 20, _ROUTER,
                "The most steps for which a waiting request that fits may be passed over."),
        Setting("prefix_cache_tokens", _NATURAL, None, _ROUTER,
                "How many tokens of finished requests are kept for later ones to reuse; 0 turns the prefix cache off.",
                unset="all that fit on a GPU; on a CPU, as many bytes as the weights have, or 512 MiB if that is more"),
        Setting("speculate", click.IntRange(0, 64), 0, _ALL,
                "Guess up to this many tokens per step from a request's own text. Answers do not change."),
        Setting("run_ahead", _one_of("auto", "on", "off"), "auto", _ROUTER,
                "Plan and send each step while the one before it runs. With auto, a CPU does so only while no prompt "
                "is being computed. Answers do not change."),
    ],
    "Sampling": [
        Setting("ignore_generation_config", _SWITCH, False, _ROUTER,
                "Take only end tokens from the model's generation_config.json, and no defaults for requests."),
        Setting("watermark_gamma", _Number(0, 1, min_open=True, max_open=True), 0.5, _ROUTER,
                "The share of the vocabulary that a watermark favours."),
        Setting("watermark_delta", _Number(0, 100), 2.0, _ROUTER, "What a watermark adds to the favoured logits."),
    ],
    "Health": [
        Setting("liveness_interval", _Number(min=0), 30.0, _ROUTER,
                "Seconds after which the next batch or health check first runs a real prefill; 0 is every time."),
        Setting("step_timeout", _Number(min=0, min_open=True), 120.0, _ROUTER,
                "Seconds that one step may take before the shards count as hung, or one batch of a tensor model."),
        Setting("recovery_timeout", _Number(min=0), 600.0, _ROUTER,
                "Seconds that failed shards get to be back and pass their probe. The server gives up after so long "
                "with no replica."),
        Setting("max_restarts", _NATURAL, 10, "serve",
                "How often the router, or one replica's shards, may be restarted within --restart-window."),
        Setting("restart_window", _Number(min=0, min_open=True), 600.0, "serve",
                "Seconds for which a restart counts against --max-restarts."),
        Setting("graceful_termination_timeout", _Number(min=0), 90.0, _ROUTER,
                "Seconds that running requests get to finish after SIGTERM."),
    ],
    "Logs and traces": [
        Setting("log_level", _LogLevel(["debug", "info", "warning", "error"]), "info", _ALL,
                "The least severe messages that are logged."),
        Setting("json_output", _SWITCH, False, _ALL, "Log one JSON object per line."),
        Setting("otlp_endpoint", _TEXT, None, _SERVING,
                "Export traces here: by HTTP if it ends in /v1/traces or its port is 4318, otherwise by gRPC.",
                unset="OTEL_EXPORTER_OTLP_ENDPOINT, or no export"),
        Setting("otlp_service_name", _TEXT, None, _SERVING, "The service that spans are from.",
                unset="OTEL_SERVICE_NAME, or phalanx.router and phalanx.shard"),
    ],
}
# fmt: on


def options_from(kind: type[Options], values: Values) -> Options:
    """Pick out the values that a dataclass of options has fields for."""
    hints: dict[str, Any] = get_type_hints(kind)
    chosen: dict[str, Any] = {name: values[name] for name in hints if name in values}
    for name in chosen:
        if values[name] is not None and hints[name] in (Path, Path | None):
            chosen[name] = Path(values[name])
    return kind(**chosen)

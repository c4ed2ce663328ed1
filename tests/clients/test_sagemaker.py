"""boto3 against the container's entry point, and against moto's S3. Nothing here leaves loopback."""

import json
import logging
import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest
import requests
from botocore.exceptions import ClientError
from botocore.validate import validate_parameters
from click.testing import CliRunner
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts import s3
from phalanx_launcher.artifacts.download import locate
from phalanx_launcher.commands import cli
from phalanx_launcher.telemetry import logs
from tests.support import checkpoints
from tests.support.servers import PHALANX, Process

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()
BODY = {"inputs": "the sky", "parameters": {"max_new_tokens": 9}}


@pytest.fixture(scope="module", autouse=True)
def aws():
    """Points every AWS client, also in children, at a local moto."""
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{moto.get_host_and_port()[1]}",
            "EC2_METADATA_DISABLED": "true",
            "DEFAULT_REGION": "us-east-1",
            **dict.fromkeys(["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"], "dummy"),
            **dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.devnull),
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setattr(logs, "configure", lambda *_, **__: None)
        boto3.client("s3").create_bucket(Bucket="models")
        yield
    moto.stop()


@pytest.fixture(scope="module")
def sharded(tiny_llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    checkpoints.load_reference(tiny_llama).save_pretrained(directory, max_shard_size="100KB")
    (directory / "pytorch_model.bin").write_text("unused")
    (directory / "serving.properties").write_bytes(b"option.model_id=else/where\r\noption.max_model_len = 200 \r\n")
    return checkpoints.write_tokenizer(directory)


def stage(*arguments):
    result = CliRunner().invoke(cli.main, ["sagemaker", "stage", *map(str, arguments)], catch_exceptions=False)
    return result.stderr if result.exit_code else json.loads(result.stdout)


def put(key, content=b""):
    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("models", key, content)


def fetch(url, cache):
    source = locate(url, cache=str(cache))
    source.fetch_weights()
    return source.directory


def container(*arguments, **environment):
    """What the image would run, but on loopback."""
    [program], command = (json.loads(re.search(f"^{word} (.*)", DOCKERFILE, re.M)[1]) for word in ("ENTRYPOINT", "CMD"))
    preset = dict(re.findall(r"^ENV (\w+)=(\S+)", DOCKERFILE.partition("AS cpu")[0], re.M))
    assert (preset["MODEL_STORE"], preset["PHALANX_HOSTNAME"]) == ("/opt/ml/model", "0.0.0.0")
    environment = preset | {"PHALANX_HOSTNAME": "127.0.0.1", "GRPC_PORT": "0"} | environment
    return Process(*(arguments or command), program=[Path(PHALANX).with_name(program)], environment=environment)


def test_a_staged_model_behind_the_entry_point(sharded, tmp_path):
    definition = stage(sharded, "s3://models/endpoint", "--option", "max_model_len=100")
    shape = boto3.client("sagemaker").meta.service_model.shape_for("ContainerDefinition")
    validate_parameters(definition, shape)
    source = definition["ModelDataSource"]["S3DataSource"]
    assert source == {"S3Uri": "s3://models/endpoint/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    prefix = s3.Prefix.parse(source["S3Uri"])
    prefix.download(prefix.objects(), tmp_path)  # as SageMaker does, to /opt/ml/model
    assert not (tmp_path / "pytorch_model.bin").exists()
    mounted = {name: value.replace("/opt/ml/model", str(tmp_path)) for name, value in definition["Environment"].items()}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with container(MODEL_STORE=str(tmp_path), SAGEMAKER_BIND_TO_PORT=str(port), SM_NUM_GPUS="0", **mounted) as process:
        assert process.wait_for("^ready$")["max_total_tokens"] == 100
        assert requests.get(f"http://127.0.0.1:{port}/ping").status_code == 200
        runtime = boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{port}")
        reply = runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(BODY), ContentType="application/json")
        text = json.load(reply["Body"])["generated_text"]
        assert text and reply["ContentType"] == "application/json"

        def streamed(body):
            reply = runtime.invoke_endpoint_with_response_stream(EndpointName="any", Body=json.dumps(body))
            content = b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"])
            return reply["ContentType"], [json.loads(line) for line in content.splitlines()]

        kind, lines = streamed(BODY | {"stream": True})
        assert (kind, "".join(line["token"]["text"] for line in lines)) == ("application/jsonlines", text)
        assert streamed(BODY) == ("application/json", [{"generated_text": text}])
        for invoke in (runtime.invoke_endpoint, runtime.invoke_endpoint_with_response_stream):
            with pytest.raises(ClientError, match="`inputs` is invalid"):
                invoke(EndpointName="any", Body="{}")
        process.popen.terminate()
        assert process.wait() == 0 and not process.errors


def test_the_sdks_local_mode_with_a_model_in_s3(sharded, tiny_llama, tmp_path):
    stage(sharded, "s3://models/local/")
    variables = {"HF_MODEL_ID": "s3://models/local", "OPTION_ENGINE": "Python", "TENSOR_PARALLEL_DEGREE": "2"}
    variables |= dict.fromkeys(["HF_HOME", "HUGGINGFACE_HUB_CACHE"], str(tmp_path))
    with container("djl-serving", "-s", tmp_path, PORT="0", **variables) as process:
        url = f"http://127.0.0.1:{process.wait_for('^ready$')['port']}/predictions/model"
        assert process.records("started shard 1") and process.records("downloaded 100%")
        with pytest.raises(requests.HTTPError, match="422 Client Error: Unprocessable Entity for url"):
            requests.post(url, json={"invalid": "format"}).raise_for_status()
        details = requests.post(url, json={"inputs": "the sky", "parameters": {"decoder_input_details": True}})
    prompt, answer = ([token["id"] for token in details.json()["details"][part]] for part in ("prefill", "tokens"))
    reference = checkpoints.load_reference(tiny_llama)
    expected = checkpoints.reference_logprobs(reference, prompt + answer, checkpoints.TOKENIZER_SIZE).argmax(dim=1)
    assert answer == expected[len(prompt) - 1 : -1].tolist()


def test_invoke_endpoint_in_tgis_dialect(server):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    body = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 1}}
    reply = runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(body))
    assert json.load(reply["Body"]) == [{"generated_text": "The capital of France is Paris"}]


def test_a_download_happens_once_past_a_thousand_keys_and_stays_in_the_cache(sharded, tmp_path, caplog):
    stage(sharded, "s3://models/crowded")
    for key in [*(f"crowded/a/{n}" for n in range(1001)), "crowded/", "crowded/../../../out.safetensors"]:
        put(key)
    put("crowded-2/model.safetensors")
    cache = tmp_path / "cache"
    with caplog.at_level(logging.INFO, s3.__name__), ThreadPoolExecutor() as pool:
        [directory] = set(pool.map(fetch, ["s3://models/crowded", "s3://models/crowded/"], [cache] * 2))
        assert fetch("s3://models/crowded", cache) == directory
    assert sum("downloaded 100%" in message for message in caplog.messages) == 2  # the small files, and the weights
    written = {path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"}
    assert written == {directory / path.name for path in sharded.iterdir() if path.suffix in (".json", ".safetensors")}
    assert all(path.read_bytes() == (sharded / path.name).read_bytes() for path in written)
    put("crowded/model.safetensors.index.json", b'{"weight_map": {"a": "../../../out.safetensors"}}')
    with pytest.raises(FatalError, match="outside"):
        fetch("s3://models/crowded", cache)


@pytest.mark.parametrize(("fault", "words"), [("deleted", "Not Found"), ("replaced", "changed while")])
def test_a_failed_download_leaves_no_weights(sharded, tmp_path, fault, words):
    url, last = f"s3://models/{fault}", max(sharded.glob("*.safetensors")).name
    stage(sharded, url)
    source = locate(url, cache=str(tmp_path))
    if fault == "deleted":
        boto3.client("s3").delete_object(Bucket="models", Key=f"{fault}/{last}")
    else:
        put(f"{fault}/{last}", b"other")
    with pytest.raises(FatalError, match=words):
        source.fetch_weights()
    assert not list(tmp_path.rglob("model-*"))
    stage(sharded, url)
    assert (fetch(url, tmp_path) / last).read_bytes() == (sharded / last).read_bytes()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://nothing/a", "NoSuchBucket"),
        ("s3://models/nothing", "nothing under"),
        ("s3://", "not of the form"),
        ("s3://no good/a", "Invalid bucket name"),
        ("s3://models/model.tar.gz", "is an archive"),
    ],
)
def test_prefixes_without_a_model(tmp_path, url, words):
    with pytest.raises(FatalError, match=words):
        fetch(url, tmp_path)


def test_staging_passes_s3_through_and_mixes_no_models(sharded, tiny_llama, tmp_path):
    directory = shutil.copytree(sharded, tmp_path / "model")
    (directory / "adapters/poet").mkdir(parents=True)
    (directory / "adapters/poet/adapter_config.json").write_text("{}")
    staged = stage(directory, "s3://models/first")
    assert "adapters/poet/adapter_config.json" in s3.Prefix("models", "first/").objects()
    passed = stage("s3://models/first", "s3://models/second", "--option", "dtype=bf16")
    assert passed == staged | {"Environment": {"HF_MODEL_ID": "/opt/ml/model", "OPTION_DTYPE": "bf16"}}
    assert "holds other files" in stage(tiny_llama, "s3://models/first")
    assert "--option dtype" in stage(tiny_llama, "s3://models/second", "--option", "dtype=int4")
    assert "no config.json" in stage("s3://models/second")
    assert "must be the name of a file" in stage(directory, "s3://models/first", "--option", "chat_template=../a")
    (directory / "own.jinja").touch()
    (directory / "modeling.py").touch()
    stage(directory, "s3://models/first", "--option", "chat_template=own.jinja", "--option", "trust_remote_code=true")
    assert s3.Prefix("models", "first/").objects().keys() > {"own.jinja", "modeling.py"}
    (directory / "model.py").touch()
    assert "model.py is not supported" in stage(directory, "s3://models/first")

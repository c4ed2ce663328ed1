"""Downloads from a stand-in for the Hub, and what a cache is good for without it."""

import shutil
from functools import partial

import pytest
from huggingface_hub import HfApi, constants

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts import download
from tests.support import checkpoints, hub
from tests.support.servers import Process, Server

MODEL = "owner/model"


def test_the_commit_is_the_one_that_the_files_have_and_is_remembered_for_offline_use(tiny_llama, tmp_path):
    """A mirror's summary of a model can name another commit than its files have."""
    with hub.serving("http://127.0.0.1:0", {MODEL: tiny_llama}, summary_commit="cd" * 20) as (url, _):
        for offline in "01":
            environment = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": offline}
            with Server("--model-id", MODEL, "--huggingface-hub-cache", tmp_path, environment=environment) as server:
                assert server.client.info().revision == hub.COMMIT


def test_what_building_the_model_would_refuse_is_refused_before_its_weights_are_fetched(tiny_llama, tmp_path):
    checkpoints.edit_config(model := shutil.copytree(tiny_llama, tmp_path / "model"), hidden_act="mish")
    with hub.serving("http://127.0.0.1:0", {MODEL: model}) as (url, requests):
        flags = ["--model-id", MODEL, "--huggingface-hub-cache", tmp_path / "cache", "--port", 0, "--grpc-port", 0]
        with Process("serve", *flags, environment={"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0"}) as process:
            assert process.wait() == 1 and "the activation 'mish' is not supported" in process.log
    assert not [path for _, path in requests if path.endswith(".safetensors")]


@pytest.fixture
def private_hub(tiny_llama, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "README.md").write_text("A model")
    (model / "generation_config.json").write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    for name in ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with hub.serving("http://127.0.0.1:0", {MODEL: model}, token="right") as (url, _):
        api = HfApi(endpoint=url)
        monkeypatch.setattr(download, "model_info", api.model_info)
        for name in ("snapshot_download", "hf_hub_download"):
            monkeypatch.setattr(download, name, partial(getattr(download, name), endpoint=url))
        yield api


def fetch(cache):
    source = download.locate(MODEL, cache=str(cache))
    source.fetch_weights()
    return source


def test_tgis_variable_for_the_token_counts_unless_the_usual_one_is_set(private_hub, tmp_path, monkeypatch):
    with pytest.raises(FatalError):
        fetch(tmp_path / "none")
    monkeypatch.setenv("HF_API_TOKEN", "right")
    assert fetch(tmp_path / "tgi").commit == hub.COMMIT
    monkeypatch.setenv("HF_API_TOKEN", "stale")
    monkeypatch.setenv("HF_TOKEN", "right")
    assert fetch(tmp_path / "both").commit == hub.COMMIT


@pytest.mark.parametrize(
    ("patterns", "warning", "error"),
    [
        (["*.json", "*.jinja", "*.safetensors"], None, None),
        (["config.json", "tokenizer*", "*.jinja", "*.safetensors"], "lacks generation_config.json;", None),
        (["*.json", "*.jinja"], None, "model.safetensors of owner/model is not in the cache"),
        (["README.md"], None, "owner/model is not a directory or in the cache"),
    ],
)
def test_a_partly_filled_cache_offline(private_hub, tmp_path, monkeypatch, caplog, patterns, warning, error):
    private_hub.snapshot_download(MODEL, allow_patterns=patterns, cache_dir=tmp_path / "cache", token="right")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if error:
        with pytest.raises(FatalError, match=error):
            fetch(tmp_path / "cache")
    else:
        assert fetch(tmp_path / "cache").commit == hub.COMMIT
    warnings = [
        each.message for each in caplog.records if (each.name, each.levelname) == (download.__name__, "WARNING")
    ]
    assert [warning in each for each in warnings] == ([True] if warning else [])

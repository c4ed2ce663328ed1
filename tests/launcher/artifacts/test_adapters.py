import pytest

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.adapters import fetch_adapters, parse_entry
from phalanx_router.options import LanguageModelOptions, model_names
from tests.support.options import options


def adapter_in(directory, config='{"peft_type": "LORA"}', weights="adapter_model.safetensors"):
    directory.mkdir(parents=True)
    (directory / "adapter_config.json").write_text(config)
    (directory / weights).touch()
    return str(directory)


@pytest.mark.parametrize(
    ("entry", "parsed"),
    [
        ("owner/sql", ("owner/sql", "owner/sql", None)),
        ("owner/sql@v2", ("owner/sql", "owner/sql", "v2")),
        ("sql = owner/sql@refs/pr/1", ("sql", "owner/sql", "refs/pr/1")),
    ],
)
def test_entries(entry, parsed):
    assert parse_entry(entry) == parsed


def test_directories_keep_their_own_signs(tmp_path):
    odd = adapter_in(tmp_path / "lr=0.1 @ home")
    found = fetch_adapters([f" a={odd} ,", odd], None)
    assert [(name, str(source.directory)) for name, source in found.items()] == [("a", odd), (odd, odd)]


def test_a_hub_adapter_is_found_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--sql", "ab" * 20
    snapshot = adapter_in(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    source = fetch_adapters(["sql=owner/sql@v2"], str(tmp_path))["sql"]
    assert (str(source.directory), source.origin) == (snapshot, ("owner/sql", commit))


def test_refusals(tmp_path):
    good = adapter_in(tmp_path / "good")
    cases = {
        f"a={good},a={good}": "two adapters are named a",
        "a=": "is not of the form",
        f"={good}": "is not of the form",
        "owner/sql@": "a revision after it",
        f"a={good}@v2": "is a directory",
        f"a={tmp_path}": "cannot read .*adapter_config.json",
        adapter_in(tmp_path / "pickled", weights="adapter_model.bin"): "has no adapter_model.safetensors",
        adapter_in(tmp_path / "dora", '{"peft_type": "LORA", "use_dora": true}'): "it sets use_dora",
    }
    for listed, message in cases.items():
        with pytest.raises(FatalError, match=message):
            fetch_adapters([listed], None)
    with pytest.raises(FatalError, match="b is already a name of the model"):
        model_names(options(LanguageModelOptions, served_model_name="a, b"), "owner/model", ["b"])

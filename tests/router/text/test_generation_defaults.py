"""--override-generation-config."""

import json
import shutil

import pytest

from phalanx.internal.errors import FatalError
from phalanx.internal.settings.models import LanguageModelSettings
from phalanx_launcher.config.resolution import language_model_options
from tests.support.fake_shard import fake_router, last_admission


@pytest.mark.parametrize(("ignores", "penalty"), [(False, 2), (True, 1)])
async def test_overrides_go_between_the_model_and_the_request(tokenizer_directory, tmp_path, ignores, penalty):
    directory = shutil.copytree(tokenizer_directory, tmp_path / "model")
    config = {"do_sample": True, "temperature": 0.25, "top_k": 20, "repetition_penalty": 2, "max_new_tokens": 9}
    (directory / "generation_config.json").write_text(json.dumps(config))
    overrides = {"temperature": 0.5, "top_k": -1, "top_p": 0.75, "presence_penalty": 1.5, "max_new_tokens": 3}
    async with fake_router(directory, ignore_generation_config=ignores, override_generation_config=overrides) as router:

        async def ask(**fields):
            body = {"messages": [{"role": "user", "content": "hi"}], **fields}
            return (await router.http.post("/v1/chat/completions", json=body)).json()

        for asked, given in ((None, 3), (2, 2), (50, 3)):
            assert (await ask(max_tokens=asked, top_p=0.125))["usage"]["completion_tokens"] == given
        sent = last_admission(router).sampling
        assert (sent.temperature, sent.top_k, sent.top_p) == (0.5, 0, 0.125)
        assert (sent.presence_penalty, sent.repetition_penalty) == (1.5, penalty)
        assert "from 0 to 3, not 4" in (await ask(min_tokens=4))["error"]["message"]
        body = {"model": "fake", "max_tokens": 50, "messages": [{"role": "user", "content": "hi"}]}
        assert (await router.http.post("/v1/messages", json=body)).json()["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"temprature": 1}, "cannot set temprature, only temperature, "),
        ({"seed": 1}, "cannot set seed"),
        ({"top_p": 2}, "top_p must be a number of at least 0 and at most 1, not 2"),
        ({"typical_p": 0}, "must be a number above 0"),
        ({"temperature": "1"}, "must be a number"),
        ({"temperature": float("nan")}, "must be a number"),
        ({"top_k": True}, "must be an integer"),
        ({"max_new_tokens": 0}, "must be an integer of at least 1, not 0"),
    ],
)
def test_bad_overrides_are_refused_before_any_download(overrides, message):
    with pytest.raises(FatalError, match=f"--override-generation-config.* {message}"):
        language_model_options(LanguageModelSettings(override_generation_config=overrides), "")

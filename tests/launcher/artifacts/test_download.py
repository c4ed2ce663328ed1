"""Downloads from a mirror of the Hub, whose summary of a model can name another commit than its files have."""

from tests.support import hub
from tests.support.servers import Server

MODEL = "owner/model"


def test_the_commit_is_the_one_that_the_files_have_and_is_remembered_for_offline_use(tiny_llama, tmp_path):
    with hub.serving("http://127.0.0.1:0", {MODEL: tiny_llama}, summary_commit="cd" * 20) as (url, _):
        for offline in "01":
            environment = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": offline}
            with Server("--model-id", MODEL, "--huggingface-hub-cache", tmp_path, environment=environment) as server:
                assert server.client.info().revision == hub.COMMIT

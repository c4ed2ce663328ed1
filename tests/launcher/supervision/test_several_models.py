"""The launcher supervises any number of language models, though its command line names only one."""

import os
import signal
import sys

from tests.support.servers import FREE_PORTS, Process, Server, answer_of

# `phalanx serve`, with the model once more under another name and with a limit of its own.
TWICE = """
from dataclasses import replace
from phalanx_launcher.commands import cli, launch

def twice(settings, serve=launch.serve):
    [model] = settings.language_models
    second = replace(model, served_model_name="second", max_total_tokens=64)
    serve(replace(settings, language_models=(replace(model, served_model_name="first"), second)))

launch.serve = twice
cli.main()
"""


def test_each_model_has_its_own_settings_shards_and_restarts(tiny_llama):
    flags = ("--model-id", tiny_llama, "--max-batch-total-tokens", 1024)
    with Server(*flags, program=(sys.executable, "-P", "-c", TWICE)) as server:
        assert [server.client.info(model=name).max_total_tokens for name in ("first", "second")] == [512, 64]
        expected = answer_of(server.client.generate("hi", max_new_tokens=8))
        os.kill(server.pid_of("shard 0 of second"), signal.SIGKILL)
        assert answer_of(server.client.generate("hi", max_new_tokens=8, model="second")) == expected
        assert [server.metric("phalanx_model_restarts_total", model=name) for name in ("first", "second")] == [0, 1]
        server.popen.terminate()
        assert (server.wait(), server.errors) == (0, [])


def test_two_models_cannot_have_one_name(tiny_llama):
    program = (sys.executable, "-P", "-c", TWICE.replace('"second"', '"first"'))
    with Process("serve", *FREE_PORTS, "--model-id", tiny_llama, program=program) as launcher:
        assert (launcher.wait(), launcher.errors) == (1, ["two models are named first; see --served-model-name"])

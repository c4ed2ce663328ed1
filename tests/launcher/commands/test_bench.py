import asyncio
import json
import subprocess
from contextlib import aclosing

import pytest
from aiohttp import test_utils, web

from phalanx_launcher.commands.bench.load import Outcome, Target, summarise
from tests.support.servers import PHALANX


def bench(*arguments):
    return subprocess.run([PHALANX, "bench", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("prompts", ["text", "chat"])
def test_a_sweep(tiny_server, tmp_path, prompts):
    lengths = ["--prompt-tokens", "3-9", "--output-tokens", 12, "--shared-prefix-tokens", 8, "--prompts", prompts]
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    before = tiny_server.metric("phalanx_output_tokens_total")
    finished = bench(f"{tiny_server.url}/v1/", "--concurrency", "1,3", "--rate", 50, "--requests", 5, *lengths, *files)
    assert finished.returncode == 0, finished.stderr
    assert "3 at once" in finished.stdout
    levels = json.loads((tmp_path / "out.json").read_text())["levels"]
    assert [(level["concurrency"], level["rate"], level["output_tokens"]) for level in levels] == [
        (1, None, 60),
        (3, None, 60),
        (None, 50, 60),
    ]
    assert tiny_server.metric("phalanx_output_tokens_total") - before == 3 * 60 + 12  # with the warm-up
    assert "Output tokens per second" in (tmp_path / "out.svg").read_text()


def test_problems_are_named(tiny_server):
    for arguments, message in [
        ([tiny_server.url, "--prompt-tokens", 1, "--output-tokens", 9999], "maximum context length is 512 tokens"),
        ([tiny_server.url + "/nowhere"], "cannot list the models"),
        (["--concurrency", "1,x"], "positive numbers"),
        (["--plot", "out.txt"], "must end in"),
    ]:
        finished = bench(*arguments)
        assert finished.returncode != 0
        assert message in finished.stderr
        assert "Traceback" not in finished.stderr


@pytest.mark.parametrize("event", ["[]", '{"choices": [1]}', '{"usage": {"total_tokens": 1}}'])
def test_an_odd_event_fails_only_its_request(event):
    async def answer(request):
        return web.Response(text=f"data: {event}\n\n")

    async def ask():
        app = web.Application()
        app.router.add_post("/v1/completions", answer)
        async with test_utils.TestServer(app) as server, aclosing(Target(str(server.make_url("")))) as target:
            return await target.stream("completions", {})

    assert "not in OpenAI's format" in asyncio.run(ask()).error


def test_the_figures():
    outcomes = [Outcome(0, [1, 2, 5], 5, 7, 3), Outcome(1, [4, 6], 6, 7, 2), Outcome(2, [9], 10, error="HTTP 429")]
    figures = summarise(outcomes)
    assert (figures["requests"], figures["errors"], figures["output_tokens_per_second"]) == (2, {"HTTP 429": 1}, 0.5)
    assert (figures["first_token_ms"]["p50"], figures["first_token_ms"]["max"]) == (2000, 3000)
    assert figures["between_tokens_ms"] == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980, "max": 3000})

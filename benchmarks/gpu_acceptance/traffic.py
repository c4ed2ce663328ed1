"""Starting `phalanx serve` from the source, and sending it streams over loopback."""

import asyncio
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_acceptance.checkpoint import TOKENIZER_TOKENS
from benchmarks.gpu_acceptance.loads import PENALIZED, SAMPLED
from benchmarks.gpu_acceptance.scale import SCALE
from phalanx import AsyncClient
from tests.support.servers import Server, wait_until

PLAIN_KINDS = [{}, SAMPLED, PENALIZED]
ALL_KINDS = [
    *PLAIN_KINDS,
    {"temperature": 1.0, "regex": "([a-z]{2,6}[ ,]){200}", "ignore_eos": False},
    {"temperature": 1.0, "min_p": 0.05, "watermark": True},
    {"top_logprobs": 5, "logit_bias": {300: 3.0}},
]


class Request(NamedTuple):
    prompt: list[int]
    options: dict[str, Any]


@dataclass
class Answer:
    tokens: list[tuple[Any, ...]] = field(default_factory=list)  # each one's id, logprob and alternatives
    times: list[float] = field(default_factory=list)  # of each message, from the start of the batch
    cached_tokens: int = 0


def requests(lengths: Sequence[int], new_tokens: int, kinds: Sequence[dict[str, Any]], seed: int = 0) -> list[Request]:
    rng, common = random.Random(seed), {"max_new_tokens": new_tokens, "ignore_eos": True}
    return [
        Request(rng.choices(range(TOKENIZER_TOKENS - 1), k=tokens), common | kind | {"seed": rng.getrandbits(32)})
        for tokens, kind in zip(lengths, cycle(kinds))
    ]


@contextmanager
def serving(model: Path, *flags: object, environment: dict[str, str] | None = None) -> Iterator[Server]:
    """The server's log is copied to ours as it comes, since the job may be killed."""
    common = ["--model-id", model, "--hostname", "127.0.0.1", "--device", SCALE.device, "--num-shard", 1]
    if SCALE.cache_tokens:
        common += ["--max-batch-total-tokens", SCALE.cache_tokens]
    server = Server(*common, *flags, program=(sys.executable, "-m", "phalanx_launcher"), environment=environment)
    is_over = threading.Event()
    echo = threading.Thread(target=_echo, args=(server.lines, is_over), daemon=True)
    echo.start()
    try:
        wait_until(lambda: server.records("^ready$") or server.popen.poll() is not None, seconds=3600)
        assert server.popen.poll() is None, f"the server did not start: {server.errors or server.log[-1000:]}"
        with server:
            try:
                yield server
            finally:  # the next server needs the GPU's memory, which an orderly stop waits for
                server.popen.terminate()
                server.wait()
    finally:
        is_over.set()
        echo.join()


def _echo(lines: list[str], is_over: threading.Event) -> None:
    copied, is_last = 0, False
    while not is_last:
        is_last = is_over.wait(0.5)
        new = lines[copied:]
        copied += len(new)
        print("".join(new), end="", flush=True)


def send(
    server: Server, batch: Sequence[Request], on_message: Callable[[list[Answer]], None] | None = None
) -> list[Answer]:
    """All at once."""
    answers = [Answer() for _ in batch]

    async def read(client: AsyncClient, request: Request, answer: Answer, started: float) -> None:
        async for reply in client.generate_stream(request.prompt, **request.options):
            answer.tokens += [
                (token.id, token.logprob, *((other.id, other.logprob) for other in token.alternatives))
                for token in reply.tokens
            ]
            answer.times.append(time.monotonic() - started)
            answer.cached_tokens = reply.summary.usage.cached_input_tokens
            if on_message:
                on_message(answers)
        wanted = request.options["max_new_tokens"]
        assert len(answer.tokens) == wanted or "regex" in request.options, f"{len(answer.tokens)} of {wanted} tokens"

    async def read_all() -> None:
        async with AsyncClient(server.address) as client:
            started = time.monotonic()
            await asyncio.gather(*(read(client, *pair, started) for pair in zip(batch, answers, strict=True)))

    asyncio.run(read_all())
    return answers


def send_and_kill(server: Server, batch: Sequence[Request], rank: int) -> tuple[list[Answer], int]:
    """Kills a shard once every stream has begun. Also returns how many streams went on with its replacement."""
    starts = f"^started shard {rank}$"
    before, state, resumed = server.records(starts), "waiting", []

    def strike(answers: list[Answer]) -> None:
        nonlocal state
        if state == "waiting" and all(answer.tokens for answer in answers):
            os.kill(before[-1]["pid"], signal.SIGKILL)
            state = "killed"
        elif state == "killed" and len(server.records(starts)) > len(before):
            resumed.extend(len(answer.tokens) for answer in answers)
            state = "replaced"

    answers = send(server, batch, strike)
    return answers, sum(len(answer.tokens) > had for answer, had in zip(answers, resumed, strict=False))

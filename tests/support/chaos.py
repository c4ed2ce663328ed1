"""Sixteen streams of every kind, kept going while shards are killed and frozen."""

import asyncio
import json
import os
import random
import signal
import time
from collections import defaultdict
from contextlib import suppress
from itertools import cycle

import httpx

from phalanx import AsyncClient

STREAMS = 16
WORDS = ["the", "capital", "of", "France", "is", "Paris,", "and", "sky", "blue", "answer"]
PATTERN = "([a-z]{2,6}[ ,]){200}"
SAMPLINGS = [
    {"temperature": 0.9, "top_p": 0.95},
    {"temperature": 1.1, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 0.7, "top_k": 20},
]


async def over_grpc(client, prompt, options, tokens, variant):
    extra = [{"ignore_eos": True}, {"watermark": True}, {"regex": PATTERN}, {"presence_penalty": 0.4}][variant]
    async for reply in client.generate_stream(prompt, max_new_tokens=tokens, **options, **extra):
        yield 0, reply.text, [(token.id, token.logprob) for token in reply.tokens]


async def over_openai(http, prompt, options, tokens, variant):
    extra = {"guided_regex": PATTERN} if variant % 2 else {"n": 2, "ignore_eos": True}
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "logprobs": 0, **options, **extra}
    async for event in _events(http, "/v1/completions", body):
        [choice] = event["choices"]
        logprobs = choice["logprobs"]
        yield choice["index"], choice["text"], list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))


async def over_tgi(http, prompt, options, tokens, variant):
    extra = {"grammar": {"type": "regex", "value": PATTERN}} if variant % 2 else {"watermark": True}
    body = {"inputs": prompt, "parameters": {"max_new_tokens": tokens, **options, **extra}}
    async for event in _events(http, "/generate_stream", body):
        yield 0, event["token"]["text"], [(event["token"]["id"], event["token"]["logprob"])]


async def _events(http, path, body):
    async with http.stream("POST", path, json=body) as reply:
        assert reply.status_code == 200, await reply.aread()
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield event


class Chaos:
    def __init__(self, server, seed, new_tokens):
        self.server, self.rng, self.new_tokens = server, random.Random(seed), new_tokens
        self.replies = 0
        self.pauses = defaultdict(list)  # by kind of fault: seconds until the last stream went on
        self._last_token_at = [0.0] * STREAMS
        self._is_over = False

    async def run(self, num_faults):
        async with (
            AsyncClient(self.server.address) as client,
            httpx.AsyncClient(base_url=self.server.url, timeout=60) as http,
        ):
            ways = cycle([(over_grpc, client), (over_openai, http), (over_grpc, client), (over_tgi, http)])
            requests = [[self._request(*way, index // 4) for _ in range(2)] for index, way in zip(range(STREAMS), ways)]  # noqa: B905
            expected = await asyncio.gather(*(self._undisturbed(*each) for each in enumerate(requests)))
            async with asyncio.TaskGroup() as tasks:
                for index in range(STREAMS):
                    tasks.create_task(self._repeat(index, requests[index], expected[index]))
                await self._disturb(num_faults)
                self._is_over = True
        assert self.server.metric("phalanx_restarts_total", process="shards") == num_faults, self.server.log
        assert not self.server.errors

    def _request(self, way, client, variant):
        prompt = " ".join(self.rng.choices(WORDS, k=self.rng.randint(5, 40)))
        options = self.rng.choice(SAMPLINGS) | {"seed": self.rng.getrandbits(32)}
        tokens = self.rng.randint(self.new_tokens // 2, self.new_tokens)
        return lambda: way(client, prompt, options, tokens, variant)

    async def _read(self, index, request):
        texts, tokens = defaultdict(str), defaultdict(list)
        async for choice, text, new_tokens in request():
            texts[choice] += text
            tokens[choice] += new_tokens
            self._last_token_at[index] = time.monotonic()
        return texts, tokens

    async def _undisturbed(self, index, requests):
        return [await self._read(index, request) for request in requests]

    async def _repeat(self, index, requests, expected):
        for request, answer in cycle(zip(requests, expected, strict=True)):
            assert await self._read(index, request) == answer
            self.replies += 1
            if self._is_over:
                return

    async def _disturb(self, num_faults):
        """A fault in four comes while the shards are still loading or replaying after the one before."""
        is_early = False
        for count in range(1, num_faults + 1):
            await asyncio.sleep(self.rng.uniform(0, 6 if is_early else 1.5))
            rank, number = self.rng.randrange(2), self.rng.choice([signal.SIGKILL, signal.SIGSTOP])
            with suppress(ProcessLookupError):
                os.kill(self.server.records(f"^started shard {rank}$")[-1]["pid"], number)
            struck_at, was_early = time.monotonic(), is_early
            await _until(lambda: len(self.server.records("^started shard 1$")) > count)  # noqa: B023
            replaced_at = time.monotonic() + 0.1
            is_early = not was_early and count < num_faults and self.rng.random() < 1 / 3
            if not is_early:
                await _until(lambda: min(self._last_token_at) > replaced_at)  # noqa: B023
                self.pauses["a fault during recovery" if was_early else number.name].append(
                    time.monotonic() - struck_at
                )


async def _until(condition):
    async with asyncio.timeout(200):
        while not condition():
            await asyncio.sleep(0.1)

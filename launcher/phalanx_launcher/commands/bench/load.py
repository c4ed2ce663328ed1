"""Sending streamed requests at a fixed concurrency or as Poisson arrivals, and timing what comes back."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class BenchError(Exception):
    pass


@dataclass
class Outcome:
    """One request. Times are seconds on one clock."""

    sent: float
    chunks: list[float] = field(default_factory=list)
    ended: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Target:
    def __init__(self, url: str, api_key: str | None = None, timeout_seconds: float = 600) -> None:
        self.base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            # Some servers close a connection after a stream without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def aclose(self) -> None:
        await self.session.close()

    async def first_model(self) -> str:
        try:
            async with self.session.get(f"{self.base_url}/models", raise_for_status=True) as reply:
                return str((await reply.json())["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            raise BenchError(f"cannot list the models at {self.base_url}: {_describe(error)}") from error

    async def stream(self, route: str, body: dict[str, Any]) -> Outcome:
        outcome = Outcome(sent=time.perf_counter())
        try:
            async with self.session.post(f"{self.base_url}/{route}", json=body) as reply:
                if reply.status != 200:
                    raise BenchError(f"HTTP {reply.status}: {(await reply.text())[:300]}")
                await _read_events(reply, outcome)
        except (BenchError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            outcome.error = _describe(error)
        except (AttributeError, LookupError, TypeError) as error:
            outcome.error = f"an event is not in OpenAI's format: {error!r}"
        outcome.ended = time.perf_counter()
        return outcome


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


async def _read_events(reply: aiohttp.ClientResponse, outcome: Outcome) -> None:
    finished = False
    async for line in reply.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        now, event = time.perf_counter(), json.loads(line[5:])
        if event.get("error"):
            raise BenchError(str(event["error"])[:300])
        for choice in event.get("choices") or ():
            finished |= bool(choice.get("finish_reason"))
            if choice.get("text") or any(value for key, value in (choice.get("delta") or {}).items() if key != "role"):
                outcome.chunks.append(now)
        if usage := event.get("usage"):
            outcome.prompt_tokens, outcome.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    if not finished:
        raise BenchError("the stream ended before its answer did")
    outcome.output_tokens = outcome.output_tokens or len(outcome.chunks)


async def run_level(
    target: Target,
    route: str,
    bodies: Sequence[dict[str, Any]],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """With a rate, requests are sent on schedule however many are still open, so queueing shows as latency."""
    turns, rng = asyncio.Semaphore(concurrency or len(bodies)), random.Random(0)

    async def send(body: dict[str, Any], delay: float) -> Outcome:
        await asyncio.sleep(delay)
        async with turns:
            outcome = await target.stream(route, body)
        on_done()
        return outcome

    delays = np.cumsum([0, *(rng.expovariate(rate) if rate else 0 for _ in bodies[1:])]).tolist()
    outcomes = await asyncio.gather(*map(send, bodies, delays))
    return {"concurrency": concurrency, "rate": rate, **summarise(outcomes)}


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    good = [outcome for outcome in outcomes if outcome.error is None]
    seconds = max(outcome.ended for outcome in outcomes) - min(outcome.sent for outcome in outcomes)
    output_tokens = sum(outcome.output_tokens for outcome in good)
    return {
        "requests": len(good),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error is not None)),
        "seconds": seconds,
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in good),
        "output_tokens": output_tokens,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "first_token_ms": _percentiles([each.chunks[0] - each.sent for each in good if each.chunks]),
        "between_tokens_ms": _percentiles([b - a for each in good for a, b in pairwise(each.chunks)]),
        "request_ms": _percentiles([each.ended - each.sent for each in good]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {name: 1000 * float(np.percentile(seconds, rank)) if seconds else None for name, rank in PERCENTILES.items()}

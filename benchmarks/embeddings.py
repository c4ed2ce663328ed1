"""Embedding throughput with length bucketing on inputs of mixed lengths, with Xenova/all-MiniLM-L6-v2.

python -m benchmarks.embeddings

The comparison is the same model with its length fixed by the config, so that every input is padded to the longest.
"""

import asyncio
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
from huggingface_hub import hf_hub_download

from tests.support.servers import Server
from tests.support.tensor_models import write_config

INPUTS, MAX_TOKENS, ROUNDS = 192, 256, 3
LOADS = {"one request": (1, INPUTS), "32 clients with single inputs": (32, 1)}


def write_repository(root: Path) -> None:
    fixed = {name: {"shape": [-1, MAX_TOKENS]} for name in ("input_ids", "attention_mask", "token_type_ids")}
    for name, keys in {"by-length": {}, "unbatched": {"max_batch_size": 1}, "padded": {"inputs": fixed}}.items():
        write_config(root / name, embedding={"pooling": "mean", "max_tokens": MAX_TOKENS}, **keys)
        (root / name / "1").mkdir()
        for file in ("onnx/model.onnx", "tokenizer.json"):
            (root / name / "1" / Path(file).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))


async def inputs_per_second(url: str, model: str, texts: list[str], clients: int, size: int) -> float:
    requests = (texts[start : start + size] for start in range(0, len(texts), size))

    async def client() -> None:
        for given in requests:
            body = {"model": model, "input": given, "encoding_format": "base64"}
            async with session.post(f"{url}/v1/embeddings", json=body, raise_for_status=True) as reply:
                assert len((await reply.json())["data"]) == len(given)

    async with aiohttp.ClientSession() as session:
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return len(texts) / (time.perf_counter() - began)


if __name__ == "__main__":
    lengths = np.random.default_rng(0).lognormal(np.log(24), 1, INPUTS).astype(int).clip(3, MAX_TOKENS)
    texts = ["word " * (length - 2) for length in lengths]
    print(f"{INPUTS} inputs of {lengths.min()} to {lengths.max()} tokens, {lengths.mean():.0f} on average")
    with tempfile.TemporaryDirectory() as directory:
        write_repository(Path(directory))
        with Server("--model-repository", directory) as server:
            for model in ("by-length", "unbatched", "padded"):
                for load, shape in LOADS.items():
                    rates = [asyncio.run(inputs_per_second(server.url, model, texts, *shape)) for _ in range(ROUNDS)]
                    print(f"{model}, {load}: {np.median(rates):.0f} inputs/s ({min(rates):.0f} to {max(rates):.0f})")

"""Embedding, reranking and T5 through HTTP, beside peers in this process. Each side has all the cores, in turn.

    pip install sentence-transformers onnxruntime onnxscript ctranslate2
    python -m benchmarks.encoders [embed] [rerank] [t5]

The peers sort their inputs by length, and get their best batch size. All compute in float32, and tokenizing is timed.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.servers import Server

THREADS, ROUNDS, BATCH_SIZES = len(os.sched_getaffinity(0)), 3, (2, 4, 8, 16, 32)
SOURCE = "the keeper of a lighthouse counted ships that passed before fog came in over grey water and wrote them down"
NEW_TOKENS = 32

Job = Callable[[], object]


def texts(count: int, median_words: int, spread: float) -> list[str]:
    lengths, draw = np.random.default_rng(0).lognormal(np.log(median_words), spread, count), random.Random(0)
    return [" ".join(draw.choices(SOURCE.split(), k=length)) for length in lengths.astype(int).clip(1, 250)]


def seconds(job: Job) -> float:
    time.sleep(0.3)  # the last side's threads spin for a while
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def compare(title: str, count: int, ours: Job, peers: dict[str, dict[int, Job]]) -> None:
    """The sides take turns, so that a noisy minute falls on all of them."""
    jobs = {"Phalanx": ours}
    for name, by_size in peers.items():
        best = min(by_size, key=lambda size: seconds(by_size[size])) if len(by_size) > 1 else next(iter(by_size))
        jobs[f"{name}, batches of {best}"] = by_size[best]
    ours()
    rounds = [{name: count / seconds(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(each[name] for each in rounds) for name in jobs}
    print(f"{title}: {', '.join(f'{name} {rate:.1f}' for name, rate in rates.items())}")
    print(f"    {rates.pop('Phalanx') / max(rates.values()):.2f} times the best peer", flush=True)


def onnx_peer(path: Path | str, name: str, *columns: list[str]) -> dict[int, Job]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session, tokenizer = onnxruntime.InferenceSession(path, options), transformers.AutoTokenizer.from_pretrained(name)

    def run(size: int) -> None:
        order = np.argsort([len(text) for text in columns[-1]])
        for start in range(0, len(order), size):
            batch = [[column[index] for index in order[start : start + size]] for column in columns]
            inputs = dict(tokenizer(*batch, padding=True, return_tensors="np", return_token_type_ids=True))
            if (output := session.run(None, inputs)[0]).ndim == 3:
                (output * inputs["attention_mask"][:, :, None].astype(np.float32)).sum(axis=1)

    return {size: partial(run, size) for size in BATCH_SIZES}


def poster(server: Server) -> Callable[..., object]:
    client = httpx.Client(base_url=server.url, timeout=600)
    return lambda path, **body: client.post(path, json=body).raise_for_status().json()


def embed() -> None:
    name, inputs = "sentence-transformers/all-MiniLM-L6-v2", texts(384, 24, 1)
    model = SentenceTransformer(name, device="cpu")
    peers: dict[str, dict[int, Job]] = {
        "sentence-transformers": {size: partial(model.encode, inputs, batch_size=size) for size in BATCH_SIZES},
        "ONNX Runtime": onnx_peer(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), name, inputs),
    }
    with Server("--model-id", name, "--device", "cpu") as server:
        ours = partial(poster(server), "/v1/embeddings", input=inputs, encoding_format="base64")
        compare("embeddings a second", len(inputs), ours, peers)


def rerank() -> None:
    name, query, passages = "cross-encoder/ms-marco-MiniLM-L6-v2", "how many ships passed", texts(100, 70, 0.4)
    model, pairs = CrossEncoder(name, device="cpu"), [(query, passage) for passage in passages]
    with tempfile.TemporaryDirectory() as directory:
        example = dict(model.tokenizer([query] * 2, passages[:2], padding=True, return_tensors="pt"))
        shapes, path = dict.fromkeys(example, {0: "batch", 1: "tokens"}), Path(directory, "model.onnx")  # noqa: RUF024
        exported = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
        torch.onnx.export(exported.eval(), (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
        peers: dict[str, dict[int, Job]] = {
            "sentence-transformers": {size: partial(model.predict, pairs, batch_size=size) for size in BATCH_SIZES},
            "ONNX Runtime": onnx_peer(path, name, [query] * len(passages), passages),
        }
        with Server("--model-id", name, "--device", "cpu") as server:
            compare("passages a second", 100, partial(poster(server), "/rerank", query=query, texts=passages), peers)


def t5() -> None:
    import ctranslate2

    name, prompts = "google/flan-t5-base", [f"Translate to German: {text}" for text in texts(16, 40, 0.4)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as directory:
        ctranslate2.converters.TransformersConverter(name).convert(directory, force=True)
        translator = ctranslate2.Translator(directory, compute_type="float32", intra_threads=THREADS)

    def translate(some: list[str], size: int) -> None:
        tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(prompt)) for prompt in some]
        lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
        translator.translate_batch(tokens, max_batch_size=size, beam_size=1, **lengths)

    with Server("--model-id", name, "--device", "cpu") as server, ThreadPoolExecutor(len(prompts)) as pool:
        post = partial(poster(server), "/v1/completions", max_tokens=NEW_TOKENS, min_tokens=NEW_TOKENS, temperature=0)
        for some, sizes in ((prompts[:1], [1]), (prompts, [8, 16])):
            peers: dict[str, dict[int, Job]] = {"CTranslate2": {size: partial(translate, some, size) for size in sizes}}
            ours = partial(lambda some: list(pool.map(lambda prompt: post(prompt=prompt), some)), some)
            compare(f"tokens a second for {len(some)} clients", NEW_TOKENS * len(some), ours, peers)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    for part in sys.argv[1:] or ("embed", "rerank", "t5"):
        {"embed": embed, "rerank": rerank, "t5": t5}[part]()

"""SmolVLM's time to first token on one picture beside transformers', and another stream's longest gap meanwhile.

python -m benchmarks.images
"""

import statistics
import threading
import time
from itertools import pairwise

import httpx
from huggingface_hub import snapshot_download

from tests.support.images import SMOLVLM, ReferenceVision, file_of, picture, user
from tests.support.servers import Server

COLOURS = ("red", "green", "blue")  # a picture for each round, since a repeated one is not encoded again


def messages(colour: str, shape: str = "ellipse", question: str = "What is in this picture?") -> list[dict]:
    return [user(file_of(picture(640, 480, colour, shape)), question)]


def first_token_seconds(server: Server, chat: list[dict]) -> float:
    started = time.monotonic()
    httpx.post(
        f"{server.url}/v1/chat/completions", json={"messages": chat, "max_tokens": 1}, timeout=600
    ).raise_for_status()
    return time.monotonic() - started


def beside_a_stream(server: Server, chat: list[dict]) -> tuple[float, list[float]]:
    """The time to first token, and the gaps between the stream's tokens."""
    times, is_streaming, is_over = [], threading.Event(), threading.Event()

    def read() -> None:
        for _ in server.client.generate_stream("Once upon a time", max_new_tokens=8000, ignore_eos=True):
            times.append(time.monotonic())
            is_streaming.set()
            if is_over.is_set():
                return

    (reader := threading.Thread(target=read)).start()
    is_streaming.wait()
    seconds = first_token_seconds(server, chat)
    is_over.set()
    reader.join()
    return seconds, [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    reference = ReferenceVision(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))
    theirs = []
    for colour in COLOURS:
        started = time.monotonic()
        tokens = reference.greedy(messages(colour), 1)[0]
        theirs.append(time.monotonic() - started)
    print(f"{tokens} prompt tokens. transformers: {statistics.median(theirs):.2f} s", flush=True)
    with Server("--model-id", SMOLVLM) as server:
        for name, question in (("new picture", "What is in this picture?"), ("same picture", "Which colour is it?")):
            ours = [first_token_seconds(server, messages(colour, question=question)) for colour in COLOURS]
            print(f"Phalanx, {name}: {statistics.median(ours):.2f} s", flush=True)
        seconds, gaps = beside_a_stream(server, messages("red", "rectangle"))
        print(f"beside a stream: {seconds:.2f} s")
        print(f"its gaps: median {statistics.median(gaps):.3f} s, longest {max(gaps):.3f} s")


if __name__ == "__main__":
    main()

"""Throughput and latency of dynamic batching on a ranking model, and the server's overhead per request.

    python -m benchmarks.batching

The model is an MLP whose cost for one row is reading its weights. Each client sends one row through TF-Serving's gRPC
Predict, waits for the answer, checks it, and sends the next. The clients share the machine with the server.
"""

import asyncio
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import grpc
import numpy as np
import psutil
import torch
import uvloop

from phalanx.internal import tfserving_pb2 as pb
from tests.support.servers import Server
from tests.support.tensor_models import write_config, write_exported

WIDTHS = (1024, 4096, 2048, 512, 1)
SECONDS, ROUNDS = 3, 3
CASES = [("unbatched", 64), ("batched", 64), ("batched", 1)]
COLUMNS = ("requests/s", "rows/batch", "p50 ms", "p99 ms", "model ms/batch", "router CPU us/request")


def write_models(root: Path, rows: torch.Tensor) -> np.ndarray:
    """Returns the score of each row."""
    layers = [layer for sizes in pairwise(WIDTHS) for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU())]
    module = torch.nn.Sequential(*layers[:-1]).eval()
    write_exported(root / "batched/1", module, (rows[:2],))
    write_config(root / "unbatched", max_batch_size=1)
    (root / "unbatched/1").symlink_to(root / "batched/1")
    return module(rows).detach().numpy()[:, 0]


async def client(channel: grpc.aio.Channel, model: str, row: torch.Tensor, score: float, until: float) -> list[float]:
    shape = {"dim": [{"size": 1}, {"size": len(row)}]}
    tensor = pb.Tensor(dtype=pb.DT_FLOAT, tensor_shape=shape, tensor_content=row.numpy().tobytes())
    request = pb.PredictRequest(model_spec={"name": model}, inputs={"input": tensor}).SerializeToString()
    predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict", None, pb.PredictResponse.FromString)
    latencies = []
    while (began := time.perf_counter()) < until:
        output = (await predict(request)).outputs["output_0"]
        latencies.append(time.perf_counter() - began)
        assert abs((output.float_val or np.frombuffer(output.tensor_content, "float32"))[0] - score) < 1e-5
    return latencies


async def measure(server: Server, model: str, clients: int, rows: torch.Tensor, scores: np.ndarray) -> list[float]:
    def counters() -> np.ndarray:
        names = ("phalanx_tensor_compute_seconds_sum", "phalanx_tensor_compute_seconds_count")
        return np.array([server.metric(name, model=model) for name in names])

    router = psutil.Process(server.pid_of("router"))
    async with grpc.aio.insecure_channel(server.address) as channel:
        before, began, was_busy = counters(), time.perf_counter(), sum(router.cpu_times()[:2])
        jobs = (client(channel, model, rows[index], scores[index], began + SECONDS) for index in range(clients))
        latencies = np.concatenate(await asyncio.gather(*jobs))
        seconds, busy = time.perf_counter() - began, sum(router.cpu_times()[:2]) - was_busy
    (computing, batches), count = counters() - before, len(latencies)
    percentiles = 1e3 * np.percentile(latencies, [50, 99])
    return [count / seconds, count / batches, *percentiles, 1e3 * computing / batches, 1e6 * busy / count]


def main() -> None:
    torch.manual_seed(0)
    rows = torch.rand(64, WIDTHS[0])
    with tempfile.TemporaryDirectory() as root:
        scores = write_models(Path(root), rows)
        with Server("--model-repository", root) as server:
            rounds = [[uvloop.run(measure(server, *case, rows, scores)) for case in CASES] for _ in range(ROUNDS)]
    print("model      clients  " + "  ".join(COLUMNS))
    for (model, clients), figures in zip(CASES, np.median(rounds, axis=0), strict=True):
        cells = (f"{figure:{len(column)}.2f}" for figure, column in zip(figures, COLUMNS, strict=True))
        print(f"{model:11}{clients:7}  " + "  ".join(cells))
    gains = [batched[0] / unbatched[0] for unbatched, batched, _ in rounds]
    print("batched over unbatched, by round: " + ", ".join(f"{gain:.2f}" for gain in gains))
    overhead = statistics.median(1e3 / alone[0] - alone[4] for *_, alone in rounds)
    print(f"one client's mean round trip, less the model's time: {overhead:.2f} ms")


if __name__ == "__main__":
    main()

"""A repository that changes and loses processes while tritonclient keeps it busy."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton

from tests.support import tensor_models as models
from tests.support.servers import Server, wait_until

CLIENTS = 8


def infer(client, model, **inputs):
    sent = [
        triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]
    return client.infer(model, sent, client_timeout=120)


@contextmanager
def under_load(server, check):
    """Yields a list of what `check` has returned. Any request that fails raises at the end."""
    results, is_over = [], threading.Event()

    def keep_asking(seed):
        random = np.random.default_rng(seed)
        with triton.InferenceServerClient(server.address) as client:
            while not is_over.is_set():
                results.append(check(client, random))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(CLIENTS)]
        try:
            yield results
        finally:
            is_over.set()
            for client in clients:
                client.result()


def kill_worker(server, label, results):
    name = f"^started worker {label}$"
    before = server.records(name)
    os.kill(before[-1]["pid"], signal.SIGKILL)
    wait_until(lambda: len(server.records(name)) > len(before))
    answered = len(results)
    wait_until(lambda: len(results) > answered + 10 * CLIENTS)


def test_twenty_version_swaps_and_killed_workers_fail_no_request(tmp_path):
    def check(client, random):
        x = random.random((random.integers(1, 4), 3), "float32")
        result = infer(client, "scale", x=x)
        version = int(result.get_response().model_version)
        np.testing.assert_array_equal(result.as_numpy("y"), x * np.float32(version))
        return version

    models.write_scale(tmp_path / "scale/1", 1)
    with Server("--model-repository", tmp_path, "--repository-poll-interval", 0.1) as server:
        with under_load(server, check) as versions:
            for number in range(2, 22):
                models.write_scale(tmp_path / f"scale/{number}", number)
                wait_until(lambda: number in versions[-CLIENTS:])  # noqa: B023
                shutil.rmtree(tmp_path / f"scale/{number - 1}")
                if number % 7 == 0:
                    kill_worker(server, f"scale/{number}", versions)
        assert set(versions) >= set(range(2, 22))
        assert server.metric("phalanx_requests_ended_total") == len(versions)
        assert server.metric("phalanx_requests_ended_total", outcome="ok") == len(versions)
        assert server.metric("phalanx_tensor_batch_rows_count") < server.metric("phalanx_tensor_requests_total")
        assert 'version="20"' not in server.metrics_text()
        assert not server.errors


def test_a_repository_beside_a_language_model_loses_a_worker_unnoticed(tmp_path, tiny_llama):
    ranker = models.ranker()

    def check(client, random):
        inputs = {"features": random.random((2, 4), "float32"), "item": random.integers(10, size=2)}
        expected = models.run_directly(ranker, **inputs)["classes"]
        np.testing.assert_allclose(infer(client, "ranker", **inputs).as_numpy("classes"), expected, atol=1e-6)

    models.write_ranker(tmp_path / "ranker/1")
    with Server("--model-id", tiny_llama, "--model-repository", tmp_path) as server:
        text = server.client.generate("Hello", max_new_tokens=8).text
        with under_load(server, check) as results:
            wait_until(lambda: results)
            kill_worker(server, "ranker/1", results)
            assert server.client.generate("Hello", max_new_tokens=8).text == text
        assert server.is_healthy() and not server.errors
        assert len(server.records("^started shard")) == 1

"""`phalanx serve --draft-model`, against the same server without it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.test_gpu_serving import KINDS, answers
from tests.support import checkpoints, drafts
from tests.support.servers import Server

pytestmark = pytest.mark.models

LENGTHS = [3, 40, 17, 70, 1, 33] * 2
CRAMPED = ("--max-batch-size", 8, "--max-batch-prefill-tokens", 48, "--max-batch-total-tokens", 384)
STAND_INS = "from tests.support import gpu_stand_ins"


def counts(server):
    return [server.metric(f"phalanx_{name}") for name in ("accepted_draft_tokens_sum", "draft_tokens_total")]


def test_answers_stay_the_same_on_two_shards_through_preemption_and_recovery(tiny_llama, tiny_adapters, tmp_path):
    draft = drafts.write_draft(tiny_llama, tmp_path / "draft", 0.01, vocab_size=320, max_position_embeddings=100)
    adapter, path = next(iter(tiny_adapters.items()))
    model = ("--model-id", tiny_llama, "--num-shard", 2, "--lora-adapters", f"{adapter}={path}")
    with Server(*model) as plain:
        expected = answers(plain, LENGTHS, threads=4)
        adapted = answers(plain, LENGTHS[: len(KINDS)], threads=4, adapter=adapter)
        assert (plain.client.info().draft_model, plain.client.info().speculate) == ("", 0)
    with Server(*model, *CRAMPED, "--draft-model", draft, environment=drafts.environment(tmp_path)) as server:
        assert (server.client.info().draft_model, server.client.info().speculate) == (str(draft), 8)
        assert answers(server, LENGTHS, threads=12) == expected
        assert server.metric("phalanx_preemptions_total")
        assert [answers(server, LENGTHS[:2], threads=1) for _ in range(2)] == [expected[:2]] * 2
        assert server.metric("phalanx_cached_input_tokens_total")
        assert 50 < counts(server)[0] < counts(server)[1]
        assert answers(server, LENGTHS[: len(KINDS)], threads=4, adapter=adapter) == adapted
        shard = server.pid_of("shard 0")
        assert answers(server, LENGTHS, 12, on_start=lambda: os.kill(shard, signal.SIGKILL)) == expected
        assert server.metric("phalanx_restarts_total") == 1


def test_a_perfect_draft_never_misses_however_blocks_are_shared_and_reused(tiny_llama, tmp_path):
    """On the GPU's path, which does not round it. A stale block in its cache would show as a miss."""
    environment = drafts.environment(tmp_path, STAND_INS, "gpu_stand_ins.on_cpu()")
    flags = ("--model-id", tiny_llama, "--draft-model", tiny_llama, "--device", "cuda", "--num-shard", 1, *CRAMPED)
    with Server(*flags, environment=environment) as server:

        def ask(seed):
            prompt = [5 + (seed % 3 + 7 * place) % 200 for place in range(65 + seed)]
            options = {"temperature": seed % 2, "max_new_tokens": [1, 70, 40, 2][seed % 4], "ignore_eos": True}
            return server.client.generate(prompt, seed=seed, **options)

        with ThreadPoolExecutor(8) as pool:
            assert any(reply.summary.usage.cached_input_tokens for reply in list(pool.map(ask, range(32))))
        assert server.metric("phalanx_preemptions_total") and not server.client.info().fallbacks
        assert counts(server)[0] == counts(server)[1] > 200


def test_no_draft_compiles_a_gpu_kernel(tmp_path):
    shape = {"max_position_embeddings": 4096, "num_hidden_layers": 1}
    model = checkpoints.write(tmp_path / "model", "Qwen3", **shape, vocab_size=320, head_dim=16)
    draft = checkpoints.write(tmp_path / "draft", "Llama", **shape, vocab_size=288, head_dim=32, num_key_value_heads=1)
    variants = tmp_path / "variants"
    environment = drafts.environment(tmp_path, STAND_INS, f"gpu_stand_ins.on_meta({str(variants)!r})")
    flags = ("--model-id", model, "--draft-model", draft, "--device", "cuda", "--num-shard", 1, "--dtype", "bfloat16")
    with Server(*flags, environment=environment) as server:
        for lengths, threads in (([1, 2, 5, 16, 17, 100, 300, 1100, 4000], 1), (range(1, 200, 5), 40)):
            assert all(answers(server, lengths, threads, max_new_tokens=24, regex=None, ignore_eos=True))
        assert counts(server)[1] and "after the start" not in variants.read_text()

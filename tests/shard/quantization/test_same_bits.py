"""Same request, same answer, for every layout and every rounding, with experts and with an adapter."""

import zlib
from unittest import mock

import pytest

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.loader.checkpoint import Checkpoint
from phalanx_shard.loader.dummy_weights import quantized_noise
from tests.support import adapters, checkpoints
from tests.support.layouts import LAYOUTS
from tests.support.logits import PROMPT
from tests.support.marks import breadth_except
from tests.support.ranks import Ranks

# A dense block and then one of experts, wide enough for the K types' groups.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 32, "mlp_only_layers": [0], "num_local_experts": 3, "num_experts_per_tok": 2}
SHAPE |= {"moe_intermediate_size": 256}
ROUNDINGS = ["int4", "fp8"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = checkpoints.write(tmp_path_factory.mktemp("same-bits"), "Qwen3Moe", **SHAPE)
    adapter = adapters.write_adapter(directory, directory / "adapter", target_modules=["q_proj", "o_proj"], r=4)
    return directory, adapter


def with_layout(layout, is_reordered):
    """Every matrix, the tables too, is replaced by a random one of this layout."""

    def read_matrix(self, name, shape, rows, inputs):
        self.read(name, shape)
        whole = quantized_noise(layout, *shape, zlib.crc32(name.rpartition("_proj")[0].encode()) % 999, is_reordered)
        return whole.map_rows(lambda each: each[rows.start : rows.stop]).take_inputs(inputs)

    return mock.patch.object(Checkpoint, "read_matrix", read_matrix)


def admission(number, tokens, blocks, adapter, computed=0):
    fields = {"token_ids": tokens, "prompt_tokens": len(tokens), "blocks": blocks, "computed_tokens": computed}
    return pb.Admission(id=number, adapter=adapter, sampling=GREEDY.to_proto(top_logprobs=20), **fields)


def answer(ranks, own, chunks, neighbours=()):
    """The likeliest tokens after the prompt and in two decodes, while the neighbours take a token or more a step."""
    others, results = [each.id for each in neighbours], []
    for index, count in enumerate([*chunks, 1, 1]):
        counts = [1 if index else len(each.token_ids) for each in neighbours]
        admitted = [] if index else [*neighbours, own]
        results.append(
            ranks.step(pb.Step(admitted=admitted, admissions=[*others, own.id], token_counts=[*counts, count]))
        )
    assert all(result.finite and not result.errors for result in results)
    return [(result.token_ids[-1], result.logprobs[-1], result.alternatives[len(others)]) for result in results[-3:]]


@pytest.mark.parametrize("case", breadth_except([*LAYOUTS, "GPTQ act-order", *ROUNDINGS], "int4"))
def test_alone_in_a_batch_in_chunks_and_from_the_cache(model, case):
    directory, adapter = model
    settings = {"kernels": "tuned", "adapters": [("adapter", adapter)]}
    if case in ROUNDINGS:
        ranks = Ranks(directory, 2, quantize=case, **settings)
    else:
        with with_layout(LAYOUTS[case.removesuffix(" act-order")], case.endswith("act-order")):
            ranks = Ranks(directory, 2, **settings)
    prompt, answers = PROMPT[:70], []
    for chosen in (0, 1):
        first = 10 * chosen
        alone = answer(ranks, admission(first + 1, prompt, [2, 3, 4], chosen), [70])
        crowd = [admission(first + 5 + n, PROMPT[n : 3 + 6 * n], [10 + n], n % 2) for n in range(4)]
        assert answer(ranks, admission(first + 2, prompt, [5, 6, 7], chosen), [1, 2, 5, 37, 25], crowd) == alone
        assert answer(ranks, admission(first + 3, prompt, [5, 6, 8], chosen, computed=64), [6]) == alone
        answers.append(alone)
    assert answers[0] != answers[1]

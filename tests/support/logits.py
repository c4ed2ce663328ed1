"""A long prompt's logprobs, from our runner and from transformers."""

import random

import torch
from torch.testing import assert_close

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.cache_groups import whole_table
from phalanx.internal.sampling_params import GREEDY
from tests.support import checkpoints

PROMPT = random.Random(0).choices(range(3, 280), k=200)


def prompt_logprobs(runner, token_counts=(131, 1, 68), adapter=0):
    """[positions, vocabulary]: the whole distribution after each token but the last."""
    sampling = GREEDY.to_proto(top_logprobs=runner.info.vocab_size)
    table = whole_table(runner.info.cache_groups, range(9, 2, -1), state=3)
    admission = pb.Admission(
        id=1, token_ids=PROMPT, prompt_tokens=200, blocks=table, sampling=sampling, prompt_logprobs=True
    )
    admission.adapter = adapter
    steps = [pb.Step(admissions=[1], token_counts=[count]) for count in token_counts]
    steps[0].admitted.append(admission)
    rows = [row for step in steps for row in runner.step(step).prompt_logprobs[1].alternatives]
    ids, logprobs = (torch.tensor([getattr(row, name)[:] for row in rows]) for name in ("token_ids", "logprobs"))
    return logprobs.gather(1, ids.argsort(dim=1))


def expected_logprobs(directory):
    return checkpoints.reference_logprobs(checkpoints.load_reference(directory), PROMPT)[:-1]


def assert_matches(runner, expected):
    assert_close(prompt_logprobs(runner), expected, atol=5e-4, rtol=0)

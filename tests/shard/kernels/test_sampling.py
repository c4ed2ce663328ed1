import math

import pytest
import torch
import transformers
from torch.testing import assert_close

from phalanx_shard.kernels.interface import Draw

PLAIN = Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, uniform=0.5)


@pytest.fixture(params=["tuned", "reference"])
def kernels(request):
    return request.getfixturevalue(request.param)


def settings(rows, **changes):
    return torch.tensor([PLAIN._replace(**changes)] * rows, dtype=torch.float32)


@pytest.mark.parametrize(
    "changes",
    [
        {"top_k": 1},
        {"top_k": 17},
        {"top_p": 0.9},
        {"top_p": 1e-9},
        {"min_p": 0.05},
        {"typical_p": 0.6},
        {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.001, "typical_p": 0.9},
    ],
    ids=str,
)
def test_filters_keep_what_transformers_keeps(kernels, changes):
    logits = 3 * torch.randn(8, 1003)
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    expected = logits
    for name, value in changes.items():
        expected = warpers[name](value)(None, expected)
    tokens, scores = kernels.sample(logits, settings(8, **changes))
    assert_close(scores.log_softmax(dim=1), expected.log_softmax(dim=1), atol=1e-4, rtol=1e-4)
    assert expected.gather(1, tokens[:, None].long()).isfinite().all()


def test_draws_follow_the_distribution(kernels):
    probabilities = torch.zeros(40)
    probabilities[[1, 17, 18, 39]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    draws = settings(1000)
    draws[:, -1] = (torch.arange(1000) + 0.5) / 1000
    draws[0, -1], draws[-1, -1] = 0, 1 - 2**-24
    tokens, _ = kernels.sample(probabilities.log().repeat(1000, 1), draws)
    assert tokens.tolist() == [1] * 100 + [17] * 200 + [18] * 300 + [39] * 400


def test_each_row_has_its_own_settings(tuned, reference):
    logits = 3 * torch.randn(64, 517)
    kinds = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"typical_p": 0.5}]
    draws = torch.cat([settings(1, **kinds[row % 6], uniform=row / 64) for row in range(64)])
    tokens = tuned.sample(logits, draws)[0].tolist()
    assert tokens == reference.sample(logits, draws)[0].tolist()
    assert tokens == [tuned.sample(logits[row, None], draws[row, None])[0].item() for row in range(64)]
    assert tokens[::6] == logits[::6].argmax(dim=1).tolist()


@pytest.mark.parametrize("changes", [{"temperature": 1e-5}, {"top_p": 0.0}, {"min_p": 1.0}, {"top_k": 1}], ids=str)
def test_extreme_settings_give_the_likeliest_token(kernels, changes):
    logits = 30 * torch.randn(4, 99)
    assert kernels.sample(logits, settings(4, **changes))[0].tolist() == logits.argmax(dim=1).tolist()


def test_ties_are_kept_and_greedy_takes_the_first(kernels):
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0]])
    assert kernels.sample(logits, settings(1, top_k=1))[1].isfinite().tolist() == [[False, True, False, True]]
    assert kernels.sample(logits, settings(1, temperature=0))[0].item() == 1


@pytest.mark.parametrize("changes", [{"temperature": 0}, {"top_k": 3, "top_p": 0.5, "typical_p": 0.5}], ids=str)
def test_bad_rows_show_in_their_own_logprobs_only(kernels, changes):
    logits = torch.randn(5, 50)
    logits[0, 7], logits[1], logits[2, 9], logits[3] = math.nan, math.nan, math.inf, -math.inf
    tokens, _ = kernels.sample(logits, settings(5, **changes))
    assert all(0 <= token < 50 for token in tokens.tolist())
    assert kernels.logprobs(logits, tokens, 2).chosen.isfinite().tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("top_n", [0, 1, 20])
def test_logprobs(tuned, reference, top_n):
    logits, tokens = 5 * torch.randn(6, 1100)[:, :1003], torch.randint(1003, (6,), dtype=torch.int32)
    assert_close(tuned.logprobs(logits, tokens, top_n), reference.logprobs(logits, tokens, top_n))

"""The sampler and logprobs where several programs share a row. tests/gpu/test_kernels.py has each filter on its own."""

import math

import pytest
import torch
from torch.testing import assert_close

from phalanx_shard.kernels.cuda import vocabulary
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.interface import Draw
from phalanx_shard.kernels.reference import ReferenceKernels
from tests.support.marks import breadth

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
TUNED, REFERENCE = CudaKernels(DEVICE, torch.float16), ReferenceKernels(CPU, torch.float32)
PLAIN = Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, uniform=0.5)
# Each pair decides differently what the shortlist may leave out.
COMBINED = [
    {"top_k": 40, "top_p": 0.9, "min_p": 0.3},
    {"top_p": 0.9, "min_p": 0.3},
    {"top_p": 0.5, "typical_p": 0.5},
    {"min_p": 0.01, "typical_p": 0.7},
    {"top_k": 2500, "temperature": 3.0},
    {"top_p": 0.97, "temperature": 6.0},
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settings_of(changes):
    return torch.tensor([PLAIN._replace(uniform=torch.rand(()).item(), **row) for row in changes])


def assert_samples_as_the_reference(logits, settings):
    tokens, scores = (part.cpu() for part in TUNED.sample(logits.to(DEVICE), settings.to(DEVICE)))
    expected_tokens, expected_scores = REFERENCE.sample(logits, settings)
    assert_close(scores.log_softmax(dim=1), expected_scores.log_softmax(dim=1), atol=1e-4, rtol=1e-4)
    assert_close(tokens, expected_tokens)


@pytest.mark.parametrize("vocab", [1, 1024, 1025, 32000, 65537, 128256, 151665, 151936, 262208])
def test_the_parts_cover_a_row_and_are_many(vocab):
    parts, span = vocabulary.split(vocab)
    assert (parts - 1) * span < vocab <= parts * span
    assert min(32, math.ceil(vocab / 1024)) <= parts <= vocabulary.PARTS.value


@pytest.mark.parametrize("vocab", [3100, breadth(66001)])
def test_filters_combine_as_in_the_reference(vocab):
    logits = (3 * torch.randn(len(COMBINED), vocab)).bfloat16().float()
    assert_samples_as_the_reference(logits, settings_of(COMBINED))


def test_a_grammar_may_leave_whole_parts_empty_and_fewer_tokens_than_k():
    logits = torch.full((3, 3100), -math.inf)
    logits[:, [1030, 1062, 3099]] = torch.tensor([0.5, 0.0, 1.0])
    assert_samples_as_the_reference(logits, settings_of([{"top_k": 5}, {"top_p": 0.7}, {"temperature": 0}]))


def test_a_nan_stays_in_the_scores_that_processed_logprobs_are_made_from():
    logits = torch.randn(2, 2100).to(DEVICE)
    logits[:, 1500] = math.nan
    tokens, scores = TUNED.sample(logits, settings_of([{"top_k": 2}, {"min_p": 0.5}]).to(DEVICE))
    assert TUNED.logprobs(scores, tokens, 0).chosen.isnan().all()


@pytest.mark.parametrize(("vocab", "top_n"), [(5, 5), (2051, 9), breadth(66001, 6)])
def test_ties_among_the_top_n_go_to_the_lower_id(vocab, top_n):
    logits = torch.randn(3, vocab).round()
    logits[1] = logits[1].clamp(max=0) * torch.randn(vocab).sign().where(logits[1] == 0, 1)  # zeros of both signs
    logits[2, : vocab - 2] = -math.inf
    tokens = logits.argmax(dim=1).int()
    actual = [part.cpu() for part in TUNED.logprobs(logits.to(DEVICE), tokens.to(DEVICE), top_n)]
    assert actual[1].tolist() == logits.argsort(dim=1, descending=True, stable=True)[:, :top_n].tolist()
    assert_close(actual[2], REFERENCE.logprobs(logits, tokens, top_n).top)
    assert torch.equal(actual[0], actual[2][:, 0])


def test_a_row_has_the_same_bits_alone_and_at_another_address():
    def results(logits, settings):
        tokens, scores = TUNED.sample(logits, settings)
        return tokens, scores, *TUNED.logprobs(logits, tokens, 2)

    logits, settings = (3 * torch.randn(3, 2051)).to(DEVICE), settings_of([{}, *COMBINED[1:3]]).to(DEVICE)
    together = results(logits, settings)
    for row in range(3):
        alone = results(logits[row, None].clone(), settings[row, None].clone())
        assert_close(alone, [part[row, None] for part in together], atol=0, rtol=0)

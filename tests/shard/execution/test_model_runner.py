import hashlib

import numpy as np
import pytest
import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution.launched_step import NOT_FINITE
from phalanx_shard.execution.sequence import SequenceTable
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.platform.resources import Cores
from phalanx_shard.sampling.grammar import Grammars
from phalanx_shard.sampling.sampler import Sampler, uniforms


def settings(**changes):
    return GREEDY.to_proto(**changes)


def first_step(*samplings):
    admitted = [
        pb.Admission(id=index, token_ids=[5, 6, 7], prompt_tokens=3, blocks=[2 + index], sampling=sampling)
        for index, sampling in enumerate(samplings, start=1)
    ]
    return pb.Step(admitted=admitted, admissions=[each.id for each in admitted], token_counts=[3] * len(admitted))


class Processors:
    """A sampler whose draw only notes the logits that reach it."""

    def __init__(self, sequences, kernels=None):
        """Each sequence is its token ids, the length of its prompt, and its settings."""
        kernels = kernels or ReferenceKernels(torch.device("cpu"), torch.float32)
        draw = kernels.sample
        kernels.sample = lambda logits, draws: (setattr(self, "_seen", logits.clone()), draw(logits, draws))[1]
        self._table, self._sampler = SequenceTable(), Sampler(kernels)
        admitted = [
            pb.Admission(
                id=index, token_ids=ids, prompt_tokens=prompt, computed_tokens=len(ids) - 1, sampling=settings(**kind)
            )
            for index, (ids, prompt, kind) in enumerate(sequences)
        ]
        self.sequences, _ = self._table.apply_changes(pb.Step(admitted=admitted))
        for sequence in self.sequences:
            self._sampler.admit(sequence, Grammars(pb.Open()))

    def step(self, logits, draft=()):
        """Every sequence gets the draft, and has a row of logits for each of its tokens and one more."""
        ids = range(len(self.sequences))
        drafts = {index: list(draft) for index in ids if draft}
        work = self._table.advance(pb.Step(admissions=ids, token_counts=[1] * len(ids)), drafts)
        drawn = self._sampler.sample(logits.clone(), work, wait_for_tokens=lambda: None)
        self._table.absorb(work, drawn.token_ids.numpy())
        return self._seen


def adjusted(token_ids, prompt_tokens, logits=(2.0, -2.0, 4.0, -4.0, 1.0), **changes):
    return Processors([(token_ids, prompt_tokens, changes)]).step(torch.tensor([logits]))[0].tolist()


def test_rows_are_adjusted_as_if_alone_and_guesses_leave_no_trace():
    kinds = [{"repetition_penalty": 1.3}, {}, {"watermark": pb.Watermark(gamma=0.5, delta=2), "presence_penalty": 1}]
    kinds += [{"frequency_penalty": 0.7, "logit_bias": {3: 5, 8: -1}}]
    processors = Processors([([1, 2, 3, 3], 2, kind) for kind in kinds])
    for draft in ([3, 9], [], [], [7], [9, 9], []):
        logits, known = torch.randn(4, len(draft) + 1, 50), [list(each.token_ids) for each in processors.sequences]
        logits[:, 0, 9] += 20  # so that the last draft is partly right
        together = processors.step(logits.flatten(0, 1), draft).view(logits.shape)
        for index, guesses in np.ndindex(logits.shape[:2]):
            alone = adjusted(known[index] + draft[:guesses], 2, logits[index, guesses].tolist(), **kinds[index])
            assert together[index, guesses].tolist() == alone


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_cpus_penalties_round_as_they_always_have(is_relative):
    """The shift is worked out in float64 and rounded once. Another order would change seeded answers."""
    ids, logits = torch.randint(40, (300,)), torch.randn(1, 50)
    kind = {"repetition_penalty": 1.17, "frequency_penalty": 0.31, "presence_penalty": 0.23, "logit_bias": {5: 0.7}}
    kind["relative_frequency"], given = is_relative, settings(**kind)
    in_all, in_answer = (np.bincount(each, minlength=50) for each in (ids, ids[100:]))
    shifts = given.logit_bias[5] * (np.arange(50) == 5)
    shifts = shifts - given.frequency_penalty * (in_all / 300 if is_relative else in_answer)
    shifts = torch.tensor(shifts - given.presence_penalty * (in_answer > 0)).float()
    factors = torch.tensor(np.where(in_all > 0, given.repetition_penalty, 1)).float()
    expected = torch.where(logits < 0, logits * factors, logits / factors) + shifts
    assert torch.equal(Processors([(ids.tolist(), 100, kind)], CpuKernels(Cores(1))).step(logits), expected)


def test_repetition_penalty_covers_prompt_and_answer():
    assert adjusted([0, 0, 3], 2, repetition_penalty=2) == [1, -2, 4, -8, 1]


def test_frequency_and_presence_penalties_cover_only_the_answer():
    assert adjusted([0, 1, 1, 2], 1, frequency_penalty=0.5, presence_penalty=0.25) == [2, -3.25, 3.25, -4, 1]
    assert adjusted([0], 1, frequency_penalty=0.5) == [2, -2, 4, -4, 1]


def test_logit_bias():
    assert adjusted([0], 1, logit_bias={1: 10, 4: -1}) == [2, 8, 4, -4, 0]


def test_the_watermark_favours_a_share_that_depends_on_the_previous_token():
    def green(previous):
        logits = adjusted([9, previous], 1, [0.0] * 100, watermark=pb.Watermark(gamma=0.25, delta=3))
        return {token_id for token_id, logit in enumerate(logits) if logit == 3}

    order = torch.randperm(100, generator=torch.Generator().manual_seed(15485863 * 42))
    assert green(42) == set(order[:25].tolist()) != green(43)


def test_random_numbers_depend_on_seed_and_position():
    numbers = uniforms([0] * 300 + [1] * 300 + [2**64 - 1] * 300, list(range(300)) * 3)
    assert len(set(numbers)) == 900
    assert 0.47 < sum(numbers) / 900 < 0.53
    digest = hashlib.blake2b((2**64 - 1).to_bytes(8, "little") + (299).to_bytes(8, "little"), digest_size=3).digest()
    assert numbers[-1] == int.from_bytes(digest, "big") / 2**24  # a seed gives what it gave in earlier releases


def test_nan_in_one_sequence_fails_it_alone(load, tiny_llama):
    runner = load(tiny_llama)
    decode = pb.Step(admissions=[1, 2], token_counts=[1, 1])
    runner.step(first_step(settings(), settings()))
    expected = runner.step(decode)
    runner.step(first_step(settings(), settings()))
    runner._model.blocks[0].attention.cache.keys[3] = torch.nan
    result = runner.step(decode)
    assert (dict(result.errors), result.finite) == ({1: NOT_FINITE}, False)
    assert (result.admissions, result.token_ids, result.logprobs) == (
        [2],
        expected.token_ids[1:],
        expected.logprobs[1:],
    )


def test_an_exception_while_sampling_one_sequence_fails_it_alone(load, tiny_llama):
    result = load(tiny_llama).step(first_step(settings(logit_bias={10**6: 1}), settings(logit_bias={9: 100})))
    assert dict(result.errors) == {1: "sampling failed: a token id is outside the vocabulary"}
    assert (result.admissions, result.token_ids) == ([2], [9])


def test_the_recording_grows_with_the_batch(load, tiny_llama):
    runner = load(tiny_llama, max_batch_total_tokens=32 * 300)
    alone = runner.step(first_step(settings()))
    crowd = runner.step(first_step(*[settings()] * 290))
    assert list(crowd.logprobs) == list(alone.logprobs) * 290


def test_tgis_frequency_penalty_is_relative_to_the_whole_sequence():
    assert adjusted([0, 1, 1, 2], 3, frequency_penalty=2, relative_frequency=True) == [1.5, -3, 3.5, -4, 1]

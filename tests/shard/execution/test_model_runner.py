import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.sampling import sampler
from phalanx_shard.sampling.grammar import Grammars
from phalanx_shard.sampling.logits_processors import LogitsProcessors


def settings(**changes):
    return GREEDY.to_proto(**changes)


def first_step(*samplings):
    admitted = [
        pb.Admission(id=index, token_ids=[5, 6, 7], prompt_tokens=3, blocks=[2 + index], sampling=sampling)
        for index, sampling in enumerate(samplings, start=1)
    ]
    return pb.Step(admitted=admitted, admissions=[each.id for each in admitted], token_counts=[3] * len(admitted))


def sequence(token_ids, prompt_tokens, **changes):
    admission = pb.Admission(token_ids=token_ids, prompt_tokens=prompt_tokens, sampling=settings(**changes))
    return SequenceState(admission, Grammars(pb.Open()))


def adjust(logits, *rows):
    """A row is a sequence and its draft."""
    processors = LogitsProcessors(logits.shape[1])
    for index, (state, draft) in enumerate(rows):
        processors.add(index, state, draft)
    return processors.applied_to(logits)


def adjusted(token_ids, prompt_tokens, **changes):
    logits = torch.tensor([[2.0, -2.0, 4.0, -4.0, 1.0]])
    return adjust(logits, (sequence(token_ids, prompt_tokens, **changes), []))[0].tolist()


def test_rows_are_adjusted_as_if_alone_and_guesses_leave_no_trace():
    kinds = [{"repetition_penalty": 1.3}, {}, {"watermark": pb.Watermark(gamma=0.5, delta=2), "presence_penalty": 1}]
    kinds += [{"frequency_penalty": 0.7, "logit_bias": {3: 5, 8: -1}}]
    logits, states = torch.randn(4, 50), [sequence([1, 2, 3, 3], 2, **kind) for kind in kinds]
    for draft in ([3, 9], [], [7]):
        together = adjust(logits, *((state, draft) for state in states))
        for row, kind in enumerate(kinds):
            alone = adjust(logits[row, None], (sequence([1, 2, 3, 3, *draft], 2, **kind), []))
            assert torch.equal(together[row], alone[0])


def test_repetition_penalty_covers_prompt_and_answer():
    assert adjusted([0, 0, 3], 2, repetition_penalty=2) == [1, -2, 4, -8, 1]


def test_frequency_and_presence_penalties_cover_only_the_answer():
    assert adjusted([0, 1, 1, 2], 1, frequency_penalty=0.5, presence_penalty=0.25) == [2, -3.25, 3.25, -4, 1]
    assert adjusted([0], 1, frequency_penalty=0.5) == [2, -2, 4, -4, 1]


def test_logit_bias():
    assert adjusted([0], 1, logit_bias={1: 10, 4: -1}) == [2, 8, 4, -4, 0]


def test_the_watermark_favours_a_share_that_depends_on_the_previous_token():
    def green(previous):
        state = sequence([9, previous], 1, watermark=pb.Watermark(gamma=0.25, delta=3))
        logits = adjust(torch.zeros(1, 100), (state, []))[0]
        return set(torch.nonzero(logits == 3)[:, 0].tolist())

    order = torch.randperm(100, generator=torch.Generator().manual_seed(15485863 * 42))
    assert green(42) == set(order[:25].tolist()) != green(43)


def test_random_numbers_depend_on_seed_and_position():
    numbers = [sampler.uniform(seed, position) for seed in (0, 1, 2**64 - 1) for position in range(300)]
    assert len(set(numbers)) == 900
    assert 0.47 < sum(numbers) / 900 < 0.53


def test_nan_in_one_sequence_fails_it_alone(load, tiny_llama):
    runner = load(tiny_llama)
    decode = pb.Step(admissions=[1, 2], token_counts=[1, 1])
    runner.step(first_step(settings(), settings()))
    expected = runner.step(decode)
    runner.step(first_step(settings(), settings()))
    runner._model.blocks[0].attention.cache.keys[3] = torch.nan
    result = runner.step(decode)
    assert (dict(result.errors), result.finite) == ({1: sampler.NOT_FINITE}, False)
    assert (result.admissions, result.token_ids, result.logprobs) == (
        [2],
        expected.token_ids[1:],
        expected.logprobs[1:],
    )


def test_an_exception_while_sampling_one_sequence_fails_it_alone(load, tiny_llama):
    result = load(tiny_llama).step(first_step(settings(logit_bias={10**6: 1}), settings(logit_bias={9: 100})))
    assert dict(result.errors) == {1: "sampling failed: IndexError"}
    assert (result.admissions, result.token_ids) == ([2], [9])


def test_the_recording_grows_with_the_batch(load, tiny_llama):
    runner = load(tiny_llama, max_batch_total_tokens=32 * 300)
    alone = runner.step(first_step(settings()))
    crowd = runner.step(first_step(*[settings()] * 290))
    assert list(crowd.logprobs) == list(alone.logprobs) * 290


def test_tgis_frequency_penalty_is_relative_to_the_whole_sequence():
    assert adjusted([0, 1, 1, 2], 3, frequency_penalty=2, relative_frequency=True) == [1.5, -3, 3.5, -4, 1]

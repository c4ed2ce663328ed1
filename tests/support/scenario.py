"""A short run of steps with every kind of row, for comparing two ways of running one model."""

from phalanx.internal import shard_pb2 as pb
from tests.support.in_process import Streams


def play(shard, decodes=3):
    """Each step's result. The batch grows from one sequence to three, and one of them crosses a block's end.

    If the shard has adapters, the first sequence uses the last of them.
    """
    streams, room = Streams(shard), 4 * decodes + 4
    # This one can only repeat itself, so it gets drafts.
    results = [streams.prefill([[7] * 29], room, len(shard.info.adapters), logit_bias={7: 100}), streams.decode()]
    sampled = {"temperature": 0.9, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2, "top_logprobs": 2}
    sampled |= {"watermark": pb.Watermark(gamma=0.5, delta=2), "processed_logprobs": True}
    results += [streams.prefill([[3, 1, 4, 1, 5]], room, **sampled), streams.prefill([list(range(20, 38))], room)]
    return results + [streams.decode(draft_tokens=2 * (step % 2)) for step in range(decodes)]


def tokens_of(results):
    return [list(result.token_ids) for result in results]


def logprobs_of(results):
    return [logprob for result in results for logprob in result.logprobs]

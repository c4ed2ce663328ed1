from phalanx_shard.speculative.ngram import NgramProposer


def decode(prompt, answer, max_draft_tokens=8):
    """Each step's draft length, for a model that is bent on this answer."""
    proposer, ids, left, drafted = NgramProposer(), list(prompt), list(answer), []
    while left:
        draft = proposer.propose(ids, most=min(max_draft_tokens, len(left) - 1))
        right = next((index for index, guess in enumerate(draft) if guess != left[index]), len(draft))
        ids, left = ids + left[: right + 1], left[right + 1 :]
        drafted.append(len(draft))
    return drafted


def test_drafts_grow_while_copying_and_stop_short_of_the_limit():
    assert decode(range(100), range(10, 44)) == [0, 0, 0, 2, 4, 8, 8, 4]


def test_copying_keeps_to_its_passage():
    passage = [10, 11, 12, 1, 2, 3, 13, 14, 15, 16, 17]
    assert decode([*passage, 1, 2, 3, 99], passage) == [0, 0, 0, 2, 4]


def test_misses_back_off():
    answer = [token for fresh in range(100, 600) for token in (1, 2, 3, fresh)]
    assert 0 < sum(decode([0], answer)) < 0.04 * len(answer)

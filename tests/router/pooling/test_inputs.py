"""Tokenizing the inputs of embedders and rerankers."""

import pytest
import tokenizers

from phalanx.internal.pooling_config import PoolingConfig
from phalanx_router.pooling import inputs
from phalanx_router.pooling.types import InputOptions, Pair


def new_tokenizer(directory, words):
    """It has no token for unknown words."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    return inputs.InputTokenizer(directory / "tokenizer.json", PoolingConfig("scores"), 9, True, "")


@pytest.mark.parametrize(
    ("cut", "kept"), [("right", [[0, 0, 0, 0, 1], [0] * 4 + [1] * 4]), ("left", [[1] * 5, [1] * 8])]
)
def test_a_query_is_read_once_and_cut_anew_for_each_document(tmp_path, monkeypatch, cut, kept):
    read, encode_enough = [], inputs.encode_enough
    monkeypatch.setattr(inputs, "encode_enough", lambda *given: read.append(given[1]) or encode_enough(*given))
    query = "a " * 4 + " " * 5000 + "b " * 16
    pairs = [Pair(query, "c " * 12), Pair(query, "c")] * 40
    encoded = new_tokenizer(tmp_path, "abc").encode(pairs, InputOptions(cut=cut))
    assert [list(each.ids) for each in encoded] == [kept[0] + [2] * 4, [*kept[1], 2]] * 40
    assert read == [query]


def test_ids_are_judged_by_a_tokenizer_that_cannot_spell_every_text(tmp_path):
    tokenizer = new_tokenizer(tmp_path, ["x", "y", "two words"])
    assert not tokenizer.are_foreign([0, 1]) and tokenizer.are_foreign([2])

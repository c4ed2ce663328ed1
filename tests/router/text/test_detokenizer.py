import random

import pytest
import tokenizers

from phalanx_router.text.detokenizer import Detokenizer
from phalanx_router.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    return Tokenizer(gpt2, gpt2)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    directory = write_tokenizer(tmp_path_factory.mktemp("sentencepiece"), "sentencepiece")
    return Tokenizer(directory, directory)


def deltas(tokenizer, ids, stops=(), keep_stop=False):
    detokenizer, pieces = Detokenizer(tokenizer, stops, keep_stop), []
    for index, token_id in enumerate(ids):
        pieces.append(detokenizer.push(token_id, last=index == len(ids) - 1))
        if detokenizer.matched_stop:
            break
    return pieces


def test_any_tokens_stream_to_the_librarys_text(tokenizer, gpt2):
    library, rng = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json")), random.Random(0)
    for _ in range(2000):
        ids = [rng.choice([rng.randrange(256), rng.randrange(50257), 50256]) for _ in range(rng.randint(1, 20))]
        assert "".join(deltas(tokenizer, ids)) == library.decode(ids)


def test_any_text_comes_back_through_sentencepiece(sentencepiece):
    rng = random.Random(0)
    for _ in range(1000):
        text = "x" + "".join(rng.choices(["the", " ", "    ", "a", "\n", "é", "🤗", "你"], k=rng.randint(0, 12)))
        assert "".join(deltas(sentencepiece, sentencepiece.encode(text))) == " " + text


def test_stops_cut_where_a_search_of_the_whole_text_would(tokenizer_directory):
    rng, tokenizer = random.Random(0), Tokenizer(tokenizer_directory, tokenizer_directory)
    pieces = [ids for text in ("a", "b", "ab", "ba", "aa", " ", "é", "你") for ids in tokenizer.encode(text)]
    for _ in range(3000):
        ids = rng.choices(pieces, k=rng.randint(1, 15))
        stops = ["".join(rng.choices("aab é", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        text = kept = "".join(deltas(tokenizer, ids))
        for end in range(len(text) + 1):
            if matched := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                text, kept = text[: end - max(matched)], text[:end]
                break
        assert "".join(deltas(tokenizer, ids, stops)) == text
        assert "".join(deltas(tokenizer, ids, stops, keep_stop=True)) == kept


def test_characters_are_never_split(tokenizer):
    ids = tokenizer.encode("🤗你好")
    assert [piece for piece in deltas(tokenizer, ids) if piece] == ["🤗", "你", "好"]
    assert "".join(deltas(tokenizer, ids[:-1])) == "🤗你\ufffd"


def test_invalid_bytes_do_not_stall(tokenizer):
    continuation_byte = next(index for index in range(256) if tokenizer.token_bytes(index) == b"\x80")
    assert deltas(tokenizer, [continuation_byte] * 3) == ["\ufffd"] * 3


def test_indentation_survives_on_the_first_token(sentencepiece):
    ids = sentencepiece.encode("x    the")[3:]
    assert "".join(deltas(sentencepiece, ids)) == "    the"


def test_stop_examples(tokenizer):
    ids = tokenizer.encode(" Paris is the capital")
    assert deltas(tokenizer, ids, ["Pari"]) == [" "]
    assert deltas(tokenizer, ids, ["s is th"]) == [" Pari", "", ""]
    assert deltas(tokenizer, ids, [" is not"]) == [" Paris", "", " is the", " capital"]

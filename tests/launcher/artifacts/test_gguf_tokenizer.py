"""A GGUF file's tokenizer against llama.cpp's.

llama_cpp_ids.json has what `llama_tokenize` gives for TEXT with the files that `write` makes, adding and parsing
special tokens. It is from the llama.cpp in llama-cpp-python 0.3.38.
"""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import pytest
import tokenizers
from gguf import TokenType

from phalanx_launcher.artifacts.download import locate
from phalanx_launcher.artifacts.gguf.header import GgufHeader
from phalanx_launcher.artifacts.gguf.pre_tokenizers import PRE_TOKENIZERS
from phalanx_launcher.artifacts.gguf.tokenizer import GgufVocabulary
from phalanx_router.chat.types import Chat, ChatMessage
from phalanx_router.text.tokenizer import Tokenizer
from tests.support import checkpoints, gguf_files
from tests.support.chats import encode_chat

TEXT = (
    "  the HTTPServer's DON'T we'LL a.b(c)/d`e` $12345.678!?\r\n\n\t \n    x\u00a0y  </s> the<tool>\ufeff"
    "e\u0301Éa 你好。한국어 Привет ٣٤² नमस्ते 👨\u200d👩🤗 \u2581\x00end   "
)
EXPECTED = json.loads(Path(__file__).with_name("llama_cpp_ids.json").read_text())
# One name for each way to split.
KINDS = ["sentencepiece", *{splitter: name for name, splitter in reversed(PRE_TOKENIZERS.items())}.values()]


def write(path, kind):
    """Any two neighbours in TEXT merge, so the ids show where it was split."""
    if kind == "sentencepiece":
        symbols, alphabet = TEXT.replace(" ", "\u2581"), [f"<0x{byte:02X}>" for byte in range(256)]
        symbols = "".join(each for each in symbols if each.isprintable() and each < "\u3000")
        alphabet += sorted(set(symbols))
    else:
        to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        [(symbols, _)], alphabet = to_bytes.pre_tokenize_str(TEXT), sorted(to_bytes.alphabet())
    pairs = sorted(set(pairwise(symbols)))
    tokens = ["<unk>", "<s>", "</s>", "<tool>", *alphabet, *map("".join, pairs)]
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED]
    types += [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens[4:]]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_tokenizer_model("llama" if kind == "sentencepiece" else "gpt2")
    if kind == "sentencepiece":
        writer.add_token_scores([-float(token_id) for token_id in range(len(tokens))])
    else:
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in pairs])
    gguf_files.finish(writer)
    return path


def vocabulary_in(path):
    return GgufVocabulary(GgufHeader([path]), vocab_size=1000)


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_text_gets_the_ids_of_llama_cpp(tmp_path, kind):
    description = vocabulary_in(write(tmp_path / "vocabulary.gguf", kind)).tokenizer()
    ids = tokenizers.Tokenizer.from_str(json.dumps(description)).encode(TEXT).ids
    assert " ".join(map(str, ids)) == EXPECTED[kind]


def test_an_unknown_pre_tokenizer_is_not_guessed(tmp_path):
    assert "has the pre-tokenizer 'new'" in vocabulary_in(write(tmp_path / "vocabulary.gguf", "new")).problem


def test_a_real_model_keeps_its_tokenizer_template_and_end_tokens(smollm2, tmp_path):
    source = gguf_files.write(tmp_path / "source", vocab_size=49152, hidden_size=32)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).write_bytes((smollm2 / name).read_bytes())
    checkpoints.edit_config(source, bos_token_id=1, eos_token_id=2)
    gguf_files.convert(source, tmp_path / "model.gguf", edit=lambda writer: writer.add_tokenizer_pre("smollm"))
    directory = locate(str(tmp_path / "model.gguf"), cache=str(tmp_path)).directory
    ours, original = Tokenizer(directory, directory), Tokenizer(smollm2, smollm2)
    chat = Chat([ChatMessage("user", f"{TEXT}<|im_end|>")])
    assert encode_chat(ours, chat) == encode_chat(original, chat)
    assert ours.decode(ours.encode(TEXT)) == TEXT
    assert ours.eos_ids == original.eos_ids | set(ours.encode("<|endoftext|>"))

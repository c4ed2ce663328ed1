"""How llama.cpp splits a text before BPE, by a file's `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    # As Llama 3 does: a piece that is a token is not built by merges, and texts have a start token by default.
    is_like_llama3: bool = False


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"


def _like_gpt4(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """Words end where capitals begin. To llama.cpp, a letter beyond ASCII has both cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_like_gpt4(_DIGITS),), is_like_llama3=True),
    "dbrx smaug-bpe": PreTokenizer((_like_gpt4(_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_like_gpt4(_DIGIT),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), is_like_llama3=True),
    "gpt-4o": PreTokenizer((_by_case(_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}

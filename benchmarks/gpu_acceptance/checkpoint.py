"""A model directory that `phalanx serve` takes: random weights, and a generated tokenizer as large as a real one."""

import shutil
import string
from itertools import chain, islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu_acceptance.scale import SCALE
from tests.support.in_process import write_checkpoint

# Fewer than the model has rows for, and no multiple of 16, as in Qwen's: a kernel must not be compiled anew for that.
TOKENIZER_TOKENS = SCALE.config["vocab_size"] - 271
_END = "<|end|>"


def write_tokenizer(directory: Path) -> None:
    """Byte-level BPE whose words are the shortest runs of letters, with and without a leading space."""
    letters, alphabet = string.ascii_lowercase, sorted(pre_tokenizers.ByteLevel.alphabet())
    runs = chain.from_iterable(product("Ġ" + letters, *[letters] * length) for length in (1, 2, 3))
    words = ["".join(run) for run in islice(runs, TOKENIZER_TOKENS - len(alphabet) - 1)]
    vocabulary = {word: index for index, word in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(directory / "tokenizer.json"))


def model_directory(scratch: Path, layers: int) -> Path:
    """Written once for all the jobs that ask for it."""
    directory = scratch / f"layers-{layers}"
    if not (directory / "tokenizer.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        ends = {"bos_token_id": None, "eos_token_id": TOKENIZER_TOKENS - 1}
        write_checkpoint(directory, SCALE.config | ends | {"num_hidden_layers": layers}, SCALE.dtype)
        write_tokenizer(directory)
    return directory

"""A process that tries out grammars: one per line of standard input, answered by its fault, or null.

The compiler has limits of its own, but they do not bound its time, and only a process can be stopped.
"""

import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

from llguidance import LLTokenizer

from phalanx.internal.grammars import (
    MASK_SECONDS,
    GrammarError,
    check,
    compile_grammar,
    load_vocabulary,
    read_tokenizer,
)

TRIAL_SECONDS = 5
_MEMORY_BYTES = 2 << 30
_TRIAL_TOKENS = 8


def _try(vocabulary: LLTokenizer, grammar: str) -> None:
    """Compile, and take a short random walk, since a grammar can be cheap to compile and costly to follow."""
    matcher, rng = compile_grammar(vocabulary, grammar), random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        started = time.process_time()
        allowed = matcher.compute_logit_bias().translate(bytes([0, *[1] * 255]))
        if time.process_time() - started > MASK_SECONDS / 2:
            raise GrammarError("is too costly to follow; simplify its patterns and repetitions")
        check(matcher)
        if matcher.is_stopped():
            return
        token = allowed.find(1, rng.randrange(len(allowed)))
        matcher.consume_token(token if token >= 0 else allowed.find(1))


def _main(tokenizer_path: str, *eos_ids: str) -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    vocabulary = None
    for line in sys.stdin:
        fault = None
        try:
            vocabulary = vocabulary or load_vocabulary(read_tokenizer(Path(tokenizer_path)), list(map(int, eos_ids)))
            signal.alarm(TRIAL_SECONDS)  # kills this process, even if the router has gone
            _try(vocabulary, json.loads(line))
        except GrammarError as error:
            fault = str(error)
        signal.alarm(0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])

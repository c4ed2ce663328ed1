"""A process that tries out grammars. The compiler's own limits do not bound its time, and a process can be stopped.

Its first line is null once it is ready, or says why it cannot start.

Each line of standard input is a JSON list of grammars: the pieces of one, and then the whole. It is answered by an
empty line for each piece that passes, and then by the first fault or null. So a death too tells which was at fault.
"""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from phalanx.internal.grammars import (
    MASK_SECONDS,
    GrammarError,
    check,
    compile_grammar,
    load_vocabulary,
    read_tokenizer,
)

TRIAL_SECONDS = 5  # of processor time, so that a busy machine refuses nothing more than an idle one
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 6 << 20  # the compiler recurses, and must overflow here before it would in a shard's thread
_TRIAL_TOKENS = 8
_WALKS_OF_PIECES_SECONDS = 1
_AS_FLAGS = bytes([0, *[1] * 255])


def _walk(matcher: LLMatcher) -> None:
    """Takes a short random walk, since a grammar can be cheap to compile and costly to follow."""
    rng = random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        started = time.process_time()
        allowed = matcher.compute_logit_bias().translate(_AS_FLAGS)
        if time.process_time() - started > MASK_SECONDS / 2:
            raise GrammarError("is too costly to follow; simplify its patterns and repetitions")
        check(matcher)
        if matcher.is_stopped():
            return
        token = allowed.find(1, rng.randrange(len(allowed)))
        matcher.consume_token(token if token >= 0 else allowed.find(1))


def _try(vocabulary: LLTokenizer, grammars: list[str]) -> None:
    started = time.process_time()
    for piece in grammars[:-1]:
        matcher = compile_grammar(vocabulary, LLMatcher.grammar_from_lark(piece))
        if time.process_time() - started < _WALKS_OF_PIECES_SECONDS:
            _walk(matcher)
        print(flush=True)
    _walk(compile_grammar(vocabulary, grammars[-1]))


def _serve(tokenizer_path: str, *eos_ids: str) -> None:
    try:
        tokenizer_json = read_tokenizer(Path(tokenizer_path))
        json.loads(tokenizer_json)  # a file that is half written says nothing about the tokenizer
    except (OSError, ValueError) as error:
        print(json.dumps(f"cannot read {tokenizer_path}: {getattr(error, 'strerror', error)}"), flush=True)
        return
    vocabulary, unusable = None, None
    try:
        vocabulary = load_vocabulary(tokenizer_json, list(map(int, eos_ids)))
    except GrammarError as error:
        unusable = str(error)
    print(json.dumps(None), flush=True)
    for line in sys.stdin:
        fault = unusable
        signal.setitimer(signal.ITIMER_PROF, TRIAL_SECONDS)  # kills this process, even if the router has gone
        try:
            if vocabulary is not None:
                _try(vocabulary, json.loads(line))
        except GrammarError as error:
            fault = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)


def _main() -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=sys.argv[1:]).start()


if __name__ == "__main__":
    _main()

"""Follows grammars byte by byte, in place of a model."""

import random

from llguidance import LLTokenizer, TokenizerWrapper

from phalanx.internal.grammars import check, compile_grammar
from phalanx_router.text.grammars import LarkBuilder

_END = 256
_LONGEST = 2000


class _Bytes:
    eos_token_id, bos_token_id, special_token_ids = _END, None, (_END,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


_VOCABULARY = LLTokenizer(TokenizerWrapper(_Bytes()))


class Language:
    def __init__(self, source):
        for _, piece in source.pieces:
            compile_grammar(_VOCABULARY, piece)
        self._matcher = compile_grammar(_VOCABULARY, source.text)

    @classmethod
    def of(cls, grammar):
        builder = LarkBuilder(())
        return cls(builder.finish(builder.answer(grammar)))

    def __contains__(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def samples(self, count):
        """Random texts. Raises if a walk meets a dead end."""
        rng = random.Random(0)
        return [self._walk(rng) for _ in range(count)]

    def _walk(self, rng):
        matcher, text = self._matcher.deep_copy(), bytearray()
        while len(text) < _LONGEST:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            check(matcher)
            if allowed == [_END] or (_END in allowed and rng.random() < 0.3):
                return text.decode()
            allowed = [token for token in allowed if token != _END]
            closing, plain = [byte for byte in allowed if byte in b'"]},'], [byte for byte in allowed if byte < 127]
            draw = rng.random()
            text.append(
                rng.choice((draw < min(0.3 + len(text) / 300, 0.9) and closing) or (draw < 0.97 and plain) or allowed)
            )
            matcher.consume_token(text[-1])
        raise AssertionError(f"the walk did not end: {text[:200]}")

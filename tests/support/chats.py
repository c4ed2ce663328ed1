"""A chat model with no weights: its prompts, and what its parser and its grammar make of an answer."""

import json
import random
from functools import cached_property

from phalanx.internal.grammars import compile_grammar, load_vocabulary, read_tokenizer
from phalanx_router.chat.codec import ChatCodec
from phalanx_router.chat.detection import FormatChoice
from phalanx_router.chat.parser import AnswerParser
from phalanx_router.chat.reader import AnswerReader
from phalanx_router.chat.types import Chat, ChatMessage, answer_message
from phalanx_router.text.tokenizer import Tokenizer
from tests.support.scripted import TEMPLATE, refused_part, write_byte_tokenizer

ASKED = [ChatMessage("user", "Hello")]


def encode_chat(tokenizer, chat):
    return tokenizer.guard.encode(ChatCodec(tokenizer, tokenizer.template, FormatChoice()).render(chat)[0])


def summary(events):
    """Reasoning, text and calls. Arguments that are not JSON stay text."""
    message = answer_message(events)
    return message.reasoning, message.text, [(call.name, _loaded(call.arguments)) for call in message.tool_calls]


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


class ChatModel:
    def __init__(self, directory, template=TEMPLATE, calls=None, reasoning=None, defaults=None, **tokenizer):
        self.tokenizer = Tokenizer(write_byte_tokenizer(directory, template, **tokenizer), directory)
        self.codec = ChatCodec(self.tokenizer, self.tokenizer.template, FormatChoice(calls, reasoning), defaults)

    def prompt(self, messages=ASKED, *fields, **more):
        text, _ = self.codec.render(Chat(messages, *fields, **more))
        return self.tokenizer.decode(self.tokenizer.guard.encode(text))

    def plan(self, tools=(), grammar=None, messages=ASKED, **fields):
        chat = Chat(messages, tools, **fields)
        return self.codec.plan(chat, self.codec.render(chat)[1], grammar)

    def events(self, plan, ids, was_cut=False, stops=()):
        """For each token, and for the end."""
        reader, events = AnswerReader(plan, self.tokenizer, stops), []
        for token_id in [*ids, None]:
            events.append(reader.push(token_id, last=token_id is None, was_cut=was_cut and token_id is None))
            if reader.detokenizer.matched_stop:
                break
        return events

    def parse(self, plan, text, was_cut=False):
        """The same must come of it token by token, whole, and cut in a few random places."""
        ids = self.tokenizer.guard.encode(text)
        result = summary(event for events in self.events(plan, ids, was_cut) for event in events)
        shown = self.tokenizer.decode([i for i in ids if i in plan.shown_ids or i not in self.tokenizer.special_ids])
        rng = random.Random(0)
        for num_cuts in (0, 1, 3, 9):
            parser, cuts = AnswerParser(plan.rules), sorted(rng.choices(range(len(shown) + 1), k=num_cuts))
            events = [event for a, b in zip([0, *cuts], cuts, strict=False) for event in parser.push(shown[a:b])]
            assert summary(events + parser.push(shown[max(cuts, default=0) :], True, was_cut)) == result, cuts
        return result

    def refused(self, plan, text):
        return refused_part(self.tokenizer, self._vocabulary, plan.grammar.text, self.tokenizer.guard.encode(text))

    def walk(self, plan, seed, start="", most=3000):
        """A random answer that the grammar allows, in ASCII, or None if it does not end."""
        matcher, rng = compile_grammar(self._vocabulary, plan.grammar.text), random.Random(seed)
        ids = self.tokenizer.guard.encode(start)
        assert matcher.consume_tokens(ids), matcher.get_error()
        while len(ids) < most:
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            allowed = [each for each in self._ascii_ids if bias[each]] or [i for i, each in enumerate(bias) if each]
            [token_id] = rng.choices(allowed, [self._weight(ids, each) for each in allowed])
            if token_id in self.tokenizer.eos_ids:
                return self.tokenizer.decode(ids)
            matcher.consume_token(token_id)
            ids.append(token_id)
        return None

    def _weight(self, ids, token_id):
        """Favours what ends things: whole tokens, closing signs, and the next character of a marker."""
        text = self.tokenizer.token_text(token_id)
        if len(text) > 1 or text in '"]})':
            return 30
        tail = self.tokenizer.decode(ids[-24:]) + text
        return max((8**size for size in range(1, 5) if tail[-size:] in self._marker_text), default=1)

    @cached_property
    def _marker_text(self):
        inner = self.codec.output.calls.arguments
        return getattr(inner, "closing", None) or getattr(inner, "quote", "")

    @cached_property
    def _ascii_ids(self):
        pieces = map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))
        return [index for index, piece in enumerate(pieces) if piece.isascii() or len(piece) > 1]

    @cached_property
    def _vocabulary(self):
        return load_vocabulary(read_tokenizer(self.tokenizer.path), sorted(self.tokenizer.eos_ids))

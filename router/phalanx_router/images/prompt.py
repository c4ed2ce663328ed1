"""Puts a chat's images into its prompt.

While the history is fitted to the template, a secret mark in its message's text stands for each. The template then gets
image parts, and the placeholders that it writes are widened to the images' tokens.
"""

import re
import secrets
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from phalanx.internal import shard_pb2 as pb
from phalanx_router.chat.history import Entry
from phalanx_router.chat.types import Chat
from phalanx_router.errors import InvalidRequestError
from phalanx_router.images.layouts import ImageText, lay_out
from phalanx_router.images.reading import CheckedImage, refusal
from phalanx_router.text.tokenizer import Tokenizer


class PlacedImages(NamedTuple):
    images: Sequence[CheckedImage] = ()
    runs: Sequence[pb.ImageRun] = ()
    are_bidirectional: bool = False


class ImagePrompt:
    """For one request. Its methods are called in their order here."""

    def __init__(self, images: Sequence[CheckedImage], layout: pb.ImageLayout, tokenizer: Tokenizer) -> None:
        self._images, self._layout, self._tokenizer = images, layout, tokenizer
        self._texts = [self._text_of(image, number) for number, image in enumerate(images, 1)]
        self._secret = f"{secrets.randbelow(10**30):030d}"
        self._order: list[int] = []  # in which the template has been given them

    @property
    def num_tokens(self) -> int:
        return sum(text.tokens for text in self._texts)

    def marked(self, chat: Chat) -> Chat:
        """No line break is put between an image and the text beside it."""
        numbers = count()
        return chat.with_images(lambda _: f"{self._secret}{next(numbers):06d}")

    def with_parts(self, messages: list[Entry]) -> list[Entry]:
        self._order = []
        return [{**message, "content": self._parts(message["content"])} for message in messages]

    def widened(self, prompt: str) -> str:
        first, *rest = prompt.split(self._tokenizer.token_text(self._layout.placeholder_id))
        if len(rest) != len(self._images) or len(self._order) != len(rest):
            problem = f"has {len(self._images)} images, and the model's chat template wrote {len(rest)}"
            raise InvalidRequestError("messages", f"{problem}; most show only those of a user's message")
        return first + "".join(self._texts[index].text + after for index, after in zip(self._order, rest, strict=True))

    def placed(self, ids: Sequence[int]) -> PlacedImages:
        positions = [position for position, token_id in enumerate(ids) if token_id == self._layout.token_id]
        if len(positions) != self.num_tokens:
            raise InvalidRequestError(
                "messages", "has an image that truncation would cut, or text that spells its tokens"
            )
        runs, first = [], 0
        for index in self._order:
            key, (_, tokens, grid_width) = self._images[index].key, self._texts[index]
            for _, adjacent in groupby(enumerate(positions[first : first + tokens]), lambda pair: pair[1] - pair[0]):
                (row, position), *others = adjacent
                size = 1 + len(others)
                runs.append(pb.ImageRun(key=key, position=position, tokens=size, first_row=row, grid_width=grid_width))
            first += tokens
        return PlacedImages(self._images, runs, self._layout.HasField("square"))

    def _text_of(self, image: CheckedImage, number: int) -> ImageText:
        try:
            return lay_out(self._layout, image.width, image.height, self._tokenizer.token_text)
        except ValueError as error:
            raise refusal(number, str(error)) from error

    def _parts(self, content: Any) -> Any:
        if isinstance(content, list):
            return [each for part in content for each in (self._split(part["text"]) if "text" in part else [part])]
        return self._split(content) if content and self._secret in content else content

    def _split(self, text: str) -> list[Entry]:
        if self._secret not in text:
            return [{"type": "text", "text": text}]
        pieces = re.split(rf"{self._secret}(\d{{6}})", text)
        self._order += map(int, pieces[1::2])
        return [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

"""What the APIs share in reading a message's texts and images."""

from collections.abc import Sequence
from typing import Literal

from phalanx_router.chat.types import ImagePart

ImageDetail = Literal["auto", "low", "high", "original"]
ONLY_TEXT_AND_IMAGES = "only text and images are supported, and no audio, video, files or PDFs"
_LOW_DETAIL_PIXELS = 512  # on the longer side


def image_part(url: str, detail: ImageDetail | None) -> ImagePart:
    return ImagePart(url, _LOW_DETAIL_PIXELS if detail == "low" else None)


def content_of(parts: Sequence[str | ImagePart]) -> str | list[str | ImagePart]:
    """One text is the same as a string."""
    match parts:
        case []:
            return ""
        case [str(text)]:
            return text
    return list(parts)

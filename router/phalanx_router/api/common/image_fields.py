"""How OpenAI's two APIs give an image."""

from typing import Literal

from phalanx_router.chat.types import ImagePart

ImageDetail = Literal["auto", "low", "high", "original"]
ONLY_TEXT_AND_IMAGES = "only text and images are supported, and no audio, video, files or PDFs"
_LOW_DETAIL_PIXELS = 512  # on the longer side


def image_part(url: str, detail: ImageDetail | None) -> ImagePart:
    return ImagePart(url, _LOW_DETAIL_PIXELS if detail == "low" else None)

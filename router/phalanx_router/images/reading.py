"""Checks a chat's images, in a worker thread. Their limits are checked before any pixel is decoded."""

import base64
import binascii
import hashlib
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

from PIL import Image, ImageOps, UnidentifiedImageError

from phalanx.internal.protocol import IMAGE_FORMATS
from phalanx_router.chat.types import ImagePart
from phalanx_router.errors import InvalidRequestError
from phalanx_router.options import LanguageModelOptions

IMAGES_OF_MOST_PIXELS = 10  # a request's images may add up to so many times --max-image-pixels
_REMEMBERED_IMAGES = 4096  # a chat sends its earlier images again with every turn

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit of our own


@dataclass(frozen=True)
class CheckedImage:
    key: bytes  # a digest of its data
    data: bytes = field(repr=False)
    width: int  # these two are as it is shown, after any EXIF rotation
    height: int


def refusal(number: int, problem: str) -> InvalidRequestError:
    return InvalidRequestError("messages", f"has an image (number {number}) that {problem}")


def check_count(parts: Sequence[ImagePart], options: LanguageModelOptions) -> None:
    if len(parts) > options.max_images:
        raise InvalidRequestError("messages", f"may have {options.max_images} images (--max-images), not {len(parts)}")


def too_many_bytes(options: LanguageModelOptions) -> InvalidRequestError:
    return InvalidRequestError("messages", f"has over {options.max_image_bytes} bytes of images (--max-image-bytes)")


class ImageReader:
    def __init__(self, options: LanguageModelOptions) -> None:
        self._options = options
        self._sizes: dict[bytes, tuple[int, int]] = {}  # of those that have been decoded whole, oldest first
        self._lock = Lock()
        # Pillow's own limit has to stay, since merely opening a GIF may fill a buffer of the size that it claims.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, options.max_image_pixels)

    def read(self, parts: Sequence[ImagePart], caller: int | None) -> list[CheckedImage]:
        """Those at http URLs have been fetched.

        Keys differ by caller, so timing tells nothing of another's images. An unknown caller's are not remembered.
        """
        options = self._options
        files = [_file_of(part, number) for number, part in enumerate(parts, 1)]
        if sum(map(len, files)) > options.max_image_bytes:
            raise too_many_bytes(options)
        pixels = 0
        for number, data in enumerate(files, 1):
            with _opened(data, number) as image:
                width, height = image.size
            if width * height > options.max_image_pixels:
                limit = f"over {options.max_image_pixels} (--max-image-pixels)"
                raise refusal(number, f"has {width} by {height} pixels, which is {limit}")
            pixels += width * height
        if pixels > (most := IMAGES_OF_MOST_PIXELS * options.max_image_pixels):
            raise InvalidRequestError("messages", f"has images of over {most} pixels in all (see --max-image-pixels)")
        numbered = enumerate(zip(parts, files, strict=True), 1)
        return [self._decoded(data, part.max_side, number, caller) for number, (part, data) in numbered]

    def _decoded(self, data: bytes, max_side: int | None, number: int, caller: int | None) -> CheckedImage:
        if max_side is not None:
            data = _shrunk(data, max_side, number)
        key = hashlib.sha256((caller or 0).to_bytes(16) + data).digest()
        if caller is None:
            return CheckedImage(key, data, *_shown_size(data, number))
        if (size := self._sizes.get(key)) is None:
            size = _shown_size(data, number)
            with self._lock:
                self._sizes[key] = size
                if len(self._sizes) > _REMEMBERED_IMAGES:
                    del self._sizes[next(iter(self._sizes))]
        return CheckedImage(key, data, *size)


def _file_of(part: ImagePart, number: int) -> bytes:
    if isinstance(part.source, bytes):
        return part.source
    header, _, text = part.source.partition(",")
    if not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
        raise refusal(number, "is neither data:...;base64, nor an http or https URL")
    text = "".join(text.split()).rstrip("=")  # it may be wrapped or unpadded, and in the alphabet for URLs
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise refusal(number, "is not valid base64") from error


def _shown_size(data: bytes, number: int) -> tuple[int, int]:
    """This decodes it whole, and so finds any damage."""
    with _opened(data, number) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image.size


def _shrunk(data: bytes, max_side: int, number: int) -> bytes:
    with _opened(data, number) as image:
        if max(image.size) <= max_side:
            return data
        ImageOps.exif_transpose(image, in_place=True)
        bands, file = image.convert("RGBA").split(), io.BytesIO()
        for band in bands:  # all at once would blacken what is transparent, and some processors drop the alpha band
            band.thumbnail((max_side, max_side))
        Image.merge("RGBA", bands).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(data: bytes, number: int) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=IMAGE_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise refusal(number, f"is not in one of the formats {', '.join(IMAGE_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise refusal(number, "has far more pixels than --max-image-pixels") from error
    except Exception as error:  # each decoder fails in its own way
        raise refusal(number, f"is damaged: {error}") from error

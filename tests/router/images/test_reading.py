import base64
import io
import struct

import pytest
from PIL import Image, ImageFile

from phalanx import PhalanxError
from phalanx_router.chat.types import ImagePart
from phalanx_router.errors import InvalidRequestError
from phalanx_router.images.reading import ImageReader
from phalanx_router.options import LanguageModelOptions
from tests.support.images import data_url, file_of, picture, user
from tests.support.options import options
from tests.support.scripted import IMAGE

FILE = file_of(picture())


def read(*sources, max_side=None, **settings):
    reader = ImageReader(options(LanguageModelOptions, master_shard_uds_path=["unused"], **settings))
    return reader.read([ImagePart(source, max_side) for source in sources], caller=0)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_file_must_be_whole(kind):
    file = file_of(picture(), kind)
    assert [(image.width, image.height) for image in read(file, data_url(file))] == [(90, 60)] * 2
    with pytest.raises(InvalidRequestError, match=r"\(number 2\) that is damaged"):
        read(file, file[: len(file) * 3 // 4])


def test_base64_may_be_wrapped_unpadded_or_for_urls():
    for file in (FILE, FILE + b"\xff", FILE + b"\xff\xff"):
        for text in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
            assert read(f"DATA:;base64,{text.decode()}")[0].data == file


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,ü\ud800", "not valid base64"),
        ("data:image/png,abc", "neither data"),
        ("file:///a.png", "neither data"),
        (b"", "not in one of the formats"),
        (b"<svg/>", "not in one of the formats"),
        (file_of(picture(), "TIFF"), "not in one of the formats"),
    ],
    ids=range(8),
)
def test_what_is_no_image_is_refused(source, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        read(source)


@pytest.mark.parametrize("max_side", [None, 10])
def test_limits_are_checked_before_any_decoding(monkeypatch, max_side):
    dot, loaded = file_of(picture(9, 9)), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loaded.append)
    for files, settings, problem in [
        ([dot, FILE], {"max_image_bytes": len(FILE)}, "--max-image-bytes"),
        ([dot, FILE], {"max_image_pixels": 90 * 60 - 1}, "90 by 60 pixels"),
        ([FILE] * 11, {"max_image_pixels": 90 * 60}, "pixels in all"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            read(*files, max_side=max_side, **settings)
    assert not loaded


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("P", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG")])
def test_shrinking_keeps_rotation_and_the_colour_of_what_is_transparent(mode, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    file = file_of(picture(mode=mode), kind, exif=exif)
    [whole], [shrunk] = read(file), read(file, max_side=30)
    assert (whole.width, whole.height, shrunk.width, shrunk.height) == (60, 90, 20, 30)
    assert Image.open(io.BytesIO(shrunk.data)).getpixel((0, 0)) == (255, 255, 255, 0 if mode == "RGBA" else 255)


def test_opening_a_gif_does_not_fill_the_size_that_it_claims(monkeypatch):
    size, filled = struct.pack("<HH", 65535, 65535), []
    restores_background = b"!\xf9\x04\x09\0\0\x01\0"
    file = b"GIF89a" + size + b"\x80" + bytes(8) + restores_background + b"," + bytes(4) + size + b"\0\x02\x02D\x01\0;"
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr(Image.core, "fill", lambda *arguments: filled.append(arguments))
    with pytest.raises(InvalidRequestError, match="--max-image-pixels"):
        read(file)
    assert not filled


async def test_a_text_model_says_so(router):
    assert (await router.client.info()).max_images == 0
    with pytest.raises(PhalanxError, match="INVALID_ARGUMENT: `messages` has an image, and this model takes only text"):
        await router.client.generate([user(FILE)])


async def test_a_prompt_has_its_images_whole_and_no_others(image_router):
    async with image_router(max_images=2) as router:
        with pytest.raises(PhalanxError, match="may have 2 images"):
            await router.client.generate([user(FILE, FILE), user(FILE)])
        chat = [user("A long start", FILE, f"{IMAGE} is text")]
        ids = [token.id for token in await router.client.tokenize(chat)]
        token_id = router.shard.info.image_layout.token_id
        assert ids.count(token_id) == 6
        from_image = len(ids) - ids.index(token_id)
        await router.client.generate(chat, max_new_tokens=1, truncate=from_image)
        for kept in (from_image - 1, 3):
            with pytest.raises(PhalanxError, match="truncation would cut"):
                await router.client.generate(chat, max_new_tokens=1, truncate=kept)

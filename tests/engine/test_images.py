import base64
import io
import struct
import zlib

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

from tests.support.pictures import data_url, file_of, image_part, picture, png
from upwell_engine import images
from upwell_engine.chat.messages import Chat, text_of
from upwell_engine.errors import InvalidArgument
from upwell_engine.images import read_image, read_images


def pixels(given):
    return np.array(read_image("image", given).decode())


@pytest.mark.parametrize(
    "spell",
    [
        bytes,
        base64.b64encode,
        lambda file: base64.encodebytes(file).decode().replace("\n", "\r\n"),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: "DATA:image/jpeg;name=a.png;base64," + base64.b64encode(file).decode() + "\n",
        lambda file: b"data:;base64," + base64.b64encode(file),
    ],
)
def test_each_spelling_of_a_file_is_the_same_image(spell):
    image = read_image("image", spell(png()))
    assert (image.data, image.width, image.height, image.url) == (png(), 40, 30, data_url())


@pytest.mark.parametrize("format", images.FORMATS)
def test_each_format_is_decoded(format):
    assert np.abs(pixels(file_of(picture(1, 64, 64), format)) - np.array(picture(1, 64, 64), int)).mean() < 10


@pytest.mark.parametrize("as_given", [bytes, lambda file: PIL.Image.open(io.BytesIO(file))])
def test_an_exif_orientation_is_applied(as_given):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    lying = picture(1, 64, 32).transpose(PIL.Image.Transpose.ROTATE_90)
    upright = pixels(as_given(file_of(lying, "JPEG", exif=exif, quality=100, subsampling=0)))
    assert np.abs(upright - np.array(picture(1, 64, 32), int)).mean() < 2


@pytest.mark.parametrize("size", [(20, 15), (30, 40), (80, 60)])
def test_pillows_image_keeps_its_size_whatever_its_tags_say(size):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.ImageWidth], exif[PIL.ExifTags.Base.ImageLength] = picture().size
    resized = PIL.Image.open(io.BytesIO(file_of(picture(), "JPEG", exif=exif))).resize(size)
    assert np.array_equal(pixels(resized), np.array(resized))


def test_pillows_images_do_not_count_as_files():
    assert len(read_images("images", read_images("images", [picture(0, 4032, 3024)] * 2))) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_is_passed_over(format):
    assert pixels(file_of(picture(), format, exif=b"Exif\0\0not a TIFF header")).shape == (30, 40, 3)


def test_transparency_lies_on_white():
    palette = PIL.Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0, 0, 0, 200, 0, 0])
    assert pixels(file_of(palette, transparency=0)).tolist() == [[[255, 255, 255], [200, 0, 0]]]
    half = PIL.Image.new("LA", (1, 1), (0, 128))
    assert pixels(file_of(half)).tolist() == pixels(half).tolist() == [[[127, 127, 127]]]


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = PIL.Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert pixels(file_of(grey))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize("save", [file_of, lambda image: image])
def test_the_same_pixel_bytes_in_another_shape_have_another_digest(save):
    raw = picture(0, 30, 150).tobytes()
    tall, wide = (read_image("a", save(PIL.Image.frombytes("RGB", s, raw))) for s in [(30, 150), (150, 30)])
    assert tall.digest != wide.digest


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + png()[24:29]
    huge = png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]
    with pytest.raises(InvalidArgument, match="67108864 pixels"):
        read_image("image", huge)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("https://example.com/a.png?key=secret", "fetches none"),
        (b"file:///secret.png", "fetches none"),
        ("/home/secret.png", "reads no path"),
        ("data:image/svg+xml,<svg>secret</svg>", "must be in base64"),
        ("data:,", "is empty"),
        (png(0, 201, 1), "200 times the other"),
        (b"\0secret", "one of the formats"),
        (file_of(picture(), "EPS"), "image"),
        ({"url": "secret"}, "not dict"),
        pytest.param(bytes(images.MAX_IMAGE_BYTES + 1), "over the limit", id="large"),
        pytest.param("AAAA" * (images.MAX_IMAGE_BYTES // 3 + 1), "over the limit", id="large-text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause_and_quotes_nothing(given, reason):
    with pytest.raises(InvalidArgument, match=reason) as refused:
        read_image("image", given)
    assert "secret" not in str(refused.value) and len(str(refused.value)) < 200


def test_a_file_that_is_cut_short_is_refused_when_it_is_decoded():
    image = read_image("images[3]", png()[:-40])
    assert "PNG" not in repr(image)
    with pytest.raises(InvalidArgument, match=r"images\[3\] is damaged"):
        image.decode()
    with pytest.raises(InvalidArgument, match="image is damaged"):
        read_image("image", PIL.Image.open(io.BytesIO(image.data)))


def test_a_prompts_images_are_limited_together():
    assert len(read_images("images", [png()] * 100)) == 100
    with pytest.raises(InvalidArgument, match="at most 100 images"):
        Chat([{"role": "user", "content": [image_part()]}] * 101)
    with pytest.raises(InvalidArgument, match="bytes in all"):
        read_images("images", [png() + bytes(15 * 2**20)] * 3)


def test_a_chat_keeps_images_in_their_places():
    a, b = ({"type": "text", "text": said} for said in "ab")
    chat = Chat(
        [
            {"role": "user", "content": [a, b, {"type": "image_url", "image_url": data_url(1)}, b]},
            {"role": "tool", "content": "a", "images": [data_url(2)]},
        ]
    )
    assert [text_of(message, "#") for message in chat.messages] == ["a\nb#b", "#a"]
    assert chat.messages[1] == {"role": "tool", "content": [image_part(2), a]}
    assert [image.data for image in chat.images()] == [png(1), png(2)]
    assert Chat(chat.messages) == chat

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from pool_files import encoded, picture

from dataselect.errors import BadSample
from dataselect.pool.images import decode, dimensions
from dataselect.threads import ordered_map

RED = Image.new("RGB", (40, 30), (255, 0, 0))


def smooth(width, height):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def naive(image, size, crop=1.0):
    side = round(min(image.size) * crop)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.convert("RGB").crop((left, top, left + side, top + side))
    return np.asarray(square.resize((size, size), Image.Resampling.BICUBIC)).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("width", "height", "crop"), [(512, 384, 1), (301, 555, 1), (320, 400, 0.875), (40, 20, 1)]
)
def test_close_to_a_plain_crop_and_resize(format, width, height, crop):
    data = encoded(smooth(width, height), format, quality=95)
    pixels, image = decode(data, 64, crop), Image.open(io.BytesIO(data))
    assert (pixels.shape, pixels.dtype) == ((64, 64, 3), np.uint8)
    assert np.abs(pixels - naive(image, 64, crop)).mean() < 4


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("L", (9, 9), 90)), (90, 90, 90)),
        (encoded(Image.new("1", (9, 9), 1), "PNG"), (255, 255, 255)),
        (encoded(RED.quantize(), "PNG"), (255, 0, 0)),
        (encoded(RED.convert("CMYK")), (255, 0, 0)),
        (encoded(RED, "GIF", save_all=True, append_images=[Image.new("RGB", RED.size)]), (255, 0, 0)),
        (encoded(RED, "WEBP", save_all=True, append_images=[Image.new("RGB", RED.size)]), (255, 0, 0)),
        (encoded(Image.fromarray(np.full((9, 9), 0x4000, np.uint16)), "PNG"), (64, 64, 64)),
        (encoded(Image.fromarray(np.full((9, 9), 0.25, np.float32)), "TIFF"), (64, 64, 64)),
        (encoded(Image.new("RGBA", (9, 9), (0, 0, 255, 0)), "PNG"), (255, 255, 255)),
        (encoded(Image.new("LA", (9, 9), (0, 128)), "PNG"), (127, 127, 127)),
        (encoded(RED.quantize(), "PNG", transparency=0), (255, 255, 255)),
        (encoded(Image.new("RGB", (1, 20_000), "red"), "PNG"), (255, 0, 0)),
        (encoded(RED, exif=b"Exif\0\0nonsense"), (255, 0, 0)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_keeps_its_colour(data, colour):
    assert np.abs(decode(data, 8) - np.array(colour)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    image = smooth(96, 64)
    image.getexif()[0x0112] = orientation
    data, upright = encoded(image, format, exif=image.getexif()), ImageOps.exif_transpose(image)
    assert np.abs(decode(data, 32) - naive(upright, 32)).mean() < 6
    assert dimensions(data) == upright.size


def claiming(side):
    png = picture(format="PNG")
    chunk = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (picture(width=99, height=99)[:-900], "cut off"),
        (picture(width=99, height=99, format="PNG")[:-900], "cut off"),
        (b"", "no known format"),
        (b"<html>Not found</html>", "no known format"),
        (encoded(RED, "EPS"), "no known format"),
        (claiming(12_000), "120 million pixels"),
        (claiming(100_000), "120 million pixels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_rejects_have_a_reason(data, reason):
    with pytest.raises(BadSample, match=reason):
        decode(data, 8)


def test_threads_give_the_same_pixels():
    images = [picture(seed, 64, 48) for seed in range(40)]
    threaded = list(ordered_map(lambda data: decode(data, 16), images, 4))
    assert np.array_equal(threaded, [decode(data, 16) for data in images])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_every_small_shape_decodes(format):
    for width, height in itertools.product([1, 2, 7, 15, 17, 33, 67, 131], repeat=2):
        assert decode(picture(0, width, height, format), 4, 0.9).shape == (4, 4, 3)
        assert decode(picture(0, width, height, format), 4).shape == (4, 4, 3)

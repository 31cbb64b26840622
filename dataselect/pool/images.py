"""From an image's bytes to the square of pixels that a backbone sees."""

import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dataselect.errors import BadSample
from dataselect.pool.jpeg_format import plain_size
from dataselect.pool.model import MAX_PIXELS

Box = tuple[int, int, int, int]

Image.init()
# Never left to Pillow's own list: its EPS reader runs Ghostscript.
KNOWN: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
FORMATS = [name for name in KNOWN if name in Image.OPEN]
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TOO_LARGE = f"the image is over the limit of {MAX_PIXELS // 10**6} million pixels"
# Larger images take turns, or each thread might hold a gigabyte. A baseline JPEG shrinks as it is decoded.
LARGE_PIXELS = 30_000_000
_LARGE = threading.Lock()

# Pillow warns of large images and odd metadata, once per image and without naming it. We have our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


def decode(data: bytes, size: int, crop: float = 1.0) -> np.ndarray:
    """uint8 [size, size, 3]: the centre square, `crop` of the short side wide, upright and on white."""
    with _opened(data) as image:
        square = _square(image, size, crop)
    return _resized(square, size)


def thumbnail(data: bytes, size: int) -> tuple[Image.Image, tuple[int, int]]:
    """The whole image squeezed into an RGB square, upright and on white, and its own size."""
    with _opened(data) as image:
        stored, orientation = image.size, _orientation(image)
        drafted = image.draft(None, (2 * size, 2 * size))
        box = drafted[1] if drafted else None
        square = _resizable(image).resize((size, size), Image.Resampling.BILINEAR, box, reducing_gap=3)
        return _presentable(square, orientation), stored


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Whatever goes wrong with the image inside the block is a `BadSample`."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadSample(TOO_LARGE)
        if image.width * image.height > LARGE_PIXELS and (
            image.format != "JPEG" or "progressive" in image.info
        ):
            with _LARGE, closing(image):
                yield image
        else:
            yield image
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise nearly anything on damaged bytes
        raise BadSample(_reason(error)) from None


def dimensions(data: bytes) -> tuple[int, int] | None:
    """Width and height when upright, from the header alone."""
    if size := plain_size(data):
        return size
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Exception:
        return None
    return (image.height, image.width) if _orientation(image) >= 5 else image.size


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "the image is in no known format"
    return "the image is cut off" if "truncated" in str(error).lower() else "the image is damaged"


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF by itself."""
    if "exif" not in image.info or image.format == "TIFF":
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # broken EXIF is common, and the pixels are fine
        return 1
    return int(orientation) if orientation in UPRIGHT else 1


def _square(image: Image.Image, size: int, crop: float) -> Image.Image:
    """Cropped in one step with any shrinking by a whole factor, which leaves bicubic a factor of 2 to 4."""
    orientation = _orientation(image)
    box = _draft(image, size, crop)
    square = _resizable(image).reduce(max((box[2] - box[0]) // (2 * size), 1), box)
    return _presentable(square, orientation)


def _presentable(square: Image.Image, orientation: int) -> Image.Image:
    if orientation in UPRIGHT:  # a centred square can be turned late, when it is small
        square = square.transpose(UPRIGHT[orientation])
    if square.mode == "RGBA":
        square = Image.alpha_composite(Image.new("RGBA", square.size, "white"), square)
    return square if square.mode == "RGB" else square.convert("RGB")


def _draft(image: Image.Image, size: int, crop: float) -> Box:
    """Let a JPEG decode at 1/2, 1/4 or 1/8 where enough pixels remain. Gives the square at that scale."""
    least = math.ceil(size / crop)
    drafted = image.draft(None, (least, least))
    width, height = drafted[1][2:] if drafted else image.size
    return centre_square(width, height, crop)


def centre_square(width: float, height: float, crop: float = 1.0) -> Box:
    side = max(round(min(width, height) * crop), 1)
    left, top = max(round((width - side) / 2), 0), max(round((height - side) / 2), 0)
    return left, top, left + side, top + side


def _resized(square: Image.Image, size: int) -> np.ndarray:
    """torch has Pillow's bicubic filter for bytes, vectorised and over three times as fast."""
    pixels = np.array(square)
    if square.width == size:
        return pixels
    import torch  # not at the top, since indexing reads image headers without it

    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, (size, size), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def _resizable(image: Image.Image) -> Image.Image:
    """In a mode of 8 bits that Pillow can interpolate."""
    if image.mode.startswith(("I", "F")):
        return _eight_bits(image)
    if image.has_transparency_data:
        return image if image.mode == "RGBA" else image.convert("RGBA")
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """`convert` clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    white = max(float(values.max()), 1.0 if image.mode == "F" else 65535.0)
    values *= 255 / white
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))

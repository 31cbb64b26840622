"""From a batch of image files to the backbone's pixels, on its device."""

import io
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dataselect.devices import has_triton
from dataselect.errors import BadSample
from dataselect.pool.images import decode
from dataselect.pool.jpeg_format import plain_size
from dataselect.streams import send, turn_on

SIDES = range(16, 1537)  # of a JPEG that a GPU decodes. A CPU shrinks a larger one as it decodes it.

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def squares(
    files: Mapping[int, bytes], batch: int, size: int, device: torch.device
) -> tuple[Tensor, dict[int, str]]:
    """uint8 [batch, size, size, 3] with each file at its place, and the reasons of those that are bad."""
    with turn_on(device, "load"):
        pixels = torch.zeros(batch, size, size, 3, dtype=torch.uint8, device=device)
        done = _decode_on_gpu(files, pixels) if has_triton(device) and _jpeg_decoder(device) else ()
    rejects, on_host = {}, {}
    for place in sorted(files.keys() - done):
        try:
            on_host[place] = decode(files[place], size)
        except BadSample as reason:
            rejects[place] = str(reason)
    if on_host:
        decoded = send(torch.from_numpy(np.stack(list(on_host.values()))), device)
        with turn_on(device, "load"):
            pixels[list(on_host)] = decoded
    return pixels, rejects


@cache
def _jpeg_decoder(device: torch.device) -> Callable[..., Any] | None:
    """TorchCodec's, if its build suits this machine's CUDA."""
    Image.new("RGB", (64, 64)).save(example := io.BytesIO(), "JPEG")
    try:
        from torchcodec.decoders import decode_jpeg

        decode_jpeg(example.getvalue(), device=device)
    except (ImportError, OSError, RuntimeError):
        return None
    return decode_jpeg


def _decode_on_gpu(files: Mapping[int, bytes], pixels: Tensor) -> list[int]:
    """Returns the places that it has filled. Which files it takes depends on their own bytes alone."""
    from dataselect.gpu.resizing import write_squares

    def attempt(places: list[int]) -> list[int]:
        encoded = [torch.frombuffer(files[place], dtype=torch.uint8) for place in places]
        try:
            images = decoder(encoded, device=pixels.device)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            half = len(places) // 2  # one bad file fails them all
            return attempt(places[:half]) + attempt(places[half:]) if half else []
        write_squares(pixels, places, images)
        return places

    decoder: Any = _jpeg_decoder(pixels.device)
    sizes = ((place, plain_size(data)) for place, data in files.items())
    plain = [place for place, size in sizes if size and size[0] in SIDES and size[1] in SIDES]
    return attempt(plain) if plain else []

"""Which JPEGs a GPU may decode, and a batch's pixels whichever way they were decoded."""

import numpy as np
import pytest
import torch
from PIL import Image
from pool_files import encoded

from dataselect import pixels
from dataselect.pool.images import decode
from dataselect.pool.jpeg_format import plain_size

COARSE = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
PHOTO = Image.fromarray(COARSE).resize((53, 37), Image.BICUBIC)
TURNED = Image.Exif()
TURNED[0x0112] = 6
PLAIN = {
    "colour": encoded(PHOTO),
    "grey": encoded(PHOTO.convert("L")),
    "full chroma": encoded(PHOTO, subsampling=0, comment="hello", restart_marker_rows=1),
}
OTHERS = {
    "progressive": encoded(PHOTO, progressive=True),
    "turned": encoded(PHOTO, exif=TURNED),
    "CMYK": encoded(PHOTO.convert("CMYK")),
    "RGB": encoded(PHOTO, keep_rgb=True),
    "PNG": encoded(PHOTO, "PNG"),
}
BAD = {
    "the image is cut off": PLAIN["colour"][:-100],
    "the image is in no known format": b"\xff\xd8\xff\xd9",
}


def test_only_whole_baseline_jpegs_without_an_orientation_are_plain():
    assert {plain_size(data) for data in PLAIN.values()} == {(53, 37)}
    assert {plain_size(data) for data in (*OTHERS.values(), *BAD.values(), b"")} == {None}


def test_a_damaged_header_is_never_an_error():
    data, random = PLAIN["colour"], np.random.default_rng(0)
    for at, byte in zip(random.integers(620, size=2000), random.bytes(2000), strict=True):
        for damaged in (data[:at] + bytes([byte]) + data[at + 1 :], data[:at] + b"\xff\xd9"):
            assert min(plain_size(damaged) or [1]) > 0


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("fused", [False, True])
def test_each_file_lands_in_its_place_and_bad_ones_are_named(gpu, fused, monkeypatch):
    if fused:
        pytest.importorskip("torchcodec")
        assert pixels._jpeg_decoder(gpu)
    monkeypatch.setattr(pixels, "has_triton", lambda device: fused)
    tables = PLAIN["colour"].index(b"\xff\xc4") + 5  # the GPU's decoder fails a whole batch on this one
    damaged = PLAIN["colour"][:tables] + b"\xff" * 16 + PLAIN["colour"][tables + 16 :]
    good = [*PLAIN.values(), *OTHERS.values()]
    batch, rejects = pixels.squares(dict(enumerate([damaged, *good, *BAD.values()])), 12, 24, gpu)
    assert rejects == {0: "the image is damaged", **dict(enumerate(BAD, 9))}
    for found, data in zip(batch[1:9].cpu(), good, strict=True):
        assert (found - torch.from_numpy(decode(data, 24)).float()).abs().mean() < (3 if fused else 1e-9)
    assert not batch[[0, 9, 10, 11]].any()

"""A spurious-background set in the manner of Waterbirds, composed from CUB and Flickr photos.

The middle of a bird photo is pasted on a photo of water or of land. The label is water bird or land bird.
Background and label agree in 95 % of the training images and in half of the test images.
"""

import io
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dataselect.pool import images, reading, sources
from dataselect.work.files import atomic

SIZE, BIRD_SIZE, BIRD_CROP = 224, 96, 0.7
KINDS = ("land", "water")
WATER_BIRDS = re.compile(
    "albatross|auklet|cormorant|frigatebird|fulmar|gadwall|grebe|guillemot|gull|jaeger|kittiwake|loon"
    "|mallard|merganser|pelican|puffin|(?<![a-z])tern",
    re.IGNORECASE,
)
WATER = re.compile(
    r"\b(water|ocean|sea|lake|river|pool|waves?|beach|surf\w*|swim\w*|boat|pond)\b", re.IGNORECASE
)
LAND = re.compile(
    r"\b(grass\w*|field|forest|woods|trees?|park|hill\w*|dirt|mountains?|trail|yard)\b", re.IGNORECASE
)


def read_pairs(folder: Path, split: str, field: str) -> list[tuple[bytes, str]]:
    """Each sample's JPEG and one text field."""
    shards = sources.scan([str(folder / f"{split}-*.tar")]).shards
    members = (reading.tar_members(sample) for shard in shards for sample in reading.read(shard))
    return [(fields["jpg"], fields[field].decode()) for fields in members]


def backgrounds(data: Path, split: str) -> tuple[list[bytes], list[bytes]]:
    """Photos of land and of water, by their captions."""
    photos = read_pairs(data / "flickr", split, "txt")
    land = [photo for photo, caption in photos if LAND.search(caption) and not WATER.search(caption)]
    water = [photo for photo, caption in photos if WATER.search(caption) and not LAND.search(caption)]
    return land, water


def paste(bird: bytes, background: bytes, random: np.random.Generator) -> bytes:
    scene = Image.fromarray(images.decode(background, SIZE))
    left, top = random.integers(SIZE - BIRD_SIZE + 1, size=2).tolist()
    scene.paste(Image.fromarray(images.decode(bird, BIRD_SIZE, BIRD_CROP)), (left, top))
    buffer = io.BytesIO()
    scene.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def compose(data: Path, split: str, count: int, agreement: float, seed: int) -> pa.Table:
    random = np.random.default_rng(seed)
    names = (data / "cub" / "classes.txt").read_text().splitlines()
    birds, scenes = read_pairs(data / "cub", split, "cls"), backgrounds(data, split)
    rows = []
    for index in random.permutation(len(birds))[:count]:
        bird, species = birds[index]
        label = int(bool(WATER_BIRDS.search(names[int(species)])))
        place = label if random.random() < agreement else 1 - label
        image = paste(bird, scenes[place][random.integers(len(scenes[place]))], random)
        rows.append({"jpg": image, "label": label, "group": f"{KINDS[label]} bird on {KINDS[place]}"})
    return pa.Table.from_pylist(rows)


def write_spurious(data: Path, folder: Path, seed: int = 0) -> None:
    """Write `train-0.parquet` and `test-0.parquet` to `folder`, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count, agreement in (("train", 3000, 0.95), ("test", 1500, 0.5)):
        path = folder / f"{split}-0.parquet"
        if not path.exists():
            with atomic(path) as temporary:
                pq.write_table(compose(data, split, count, agreement, seed), temporary, row_group_size=250)

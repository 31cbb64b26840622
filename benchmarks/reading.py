"""Reading tars, and reading with decoding, on one core: dataselect beside webdataset, PIL and torchvision.

python benchmarks/reading.py [--data ../shared/data]
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import webdataset
from PIL import Image
from torchvision import transforms

from dataselect.pool import images, index, reading, sources
from dataselect.pool.model import Shard

SIZE = 224
SHAPES = [(512, 512), (683, 512), (512, 384)]


def mosaics(data: Path, count: int, width: int, height: int) -> Iterator[bytes]:
    """Photos tiled at their own scale. Enlarging one would give a smooth JPEG that is too easy to decode."""
    shards = sources.scan([str(data / "cub" / "train-*.tar")]).shards
    photos = [sample.image for sample in reading.read(shards[0]) if sample.image]
    corners = [(left, top) for left in range(0, width, SIZE) for top in range(0, height, SIZE)]
    for number in range(count):
        canvas, buffer = Image.new("RGB", (width, height)), io.BytesIO()
        for place, corner in enumerate(corners):
            canvas.paste(Image.open(io.BytesIO(photos[(number * 7 + place) % len(photos)])), corner)
        canvas.save(buffer, "JPEG", quality=95)  # img2dataset's setting
        yield buffer.getvalue()


def write_shard(path: Path, jpegs: Iterator[bytes]) -> Shard:
    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for number, jpeg in enumerate(jpegs):
            writer.write({"__key__": f"{number:09}", "jpg": jpeg, "txt": "a bird", "json": {"n": number}})
    return sources.scan([str(path)]).shards[0]


def peer(shard: Shard) -> webdataset.WebDataset:
    return webdataset.WebDataset(shard.url, shardshuffle=False)


def peer_decoded(shard: Shard) -> int:
    """Both sides stop at uint8 pixels; the usual ToTensor and Normalize would only slow this one."""
    resize = transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose([resize, transforms.CenterCrop(SIZE), transforms.PILToTensor()])
    return sum(1 for _ in peer(shard).decode("pilrgb").to_tuple("jpg").map_tuple(transform))


def our_decoded(shard: Shard) -> int:
    return sum(1 for _ in (images.decode(sample.image or b"", SIZE) for sample in reading.read(shard)))


def compare(name: str, ours: Callable[[], int], theirs: Callable[[], int], repeats: int) -> None:
    """The best of several turns each, in CPU time."""
    best = [0.0, 0.0]
    for _ in range(repeats):
        for side, run in enumerate((ours, theirs)):
            start = time.process_time()
            best[side] = max(best[side], run() / (time.process_time() - start))
    print(f"| {name} | {best[0]:,.0f} | {best[1]:,.0f} | {best[0] / best[1]:.2f}× |", flush=True)


def measure(shard: Shard, title: str, with_reading: bool, repeats: int) -> None:
    def theirs() -> int:
        return sum(1 for _ in peer(shard))

    if with_reading:
        compare("Read", lambda: sum(1 for _ in reading.read(shard)), theirs, repeats)
        compare("Index (beside a plain read)", lambda: len(index.index_shard(shard).table), theirs, repeats)
    compare(f"Read and decode, {title}", lambda: our_decoded(shard), lambda: peer_decoded(shard), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| samples/s on one core | dataselect | webdataset | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for width, height in SHAPES:
            shard = write_shard(Path(folder, "0.tar"), mosaics(options.data, options.count, width, height))
            title = f"{width}×{height}, {shard.size // options.count // 1000} kB"
            measure(shard, title, (width, height) == SHAPES[0], options.repeats)


if __name__ == "__main__":
    main()

"""Shard export beside a webdataset read-and-write loop, on the same samples in the same run.

Each figure is the best wall time of some turns, with the source in the page cache.
"""

import hashlib
import io
import itertools
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import webdataset
from common import parser, print_header, print_row
from PIL import Image

import dataselect

SHARD_SIZE = 1000
COPIES = 4  # of each shard, so that a job lasts long enough to time


def read(shards: list[Path]) -> webdataset.WebDataset:
    return webdataset.WebDataset(list(map(str, shards)), shardshuffle=False)


def name_of(sample: dict) -> tuple[str, str]:
    return sample["__url__"].rpartition("/")[2], sample["__key__"]


def usual_loop(shards: list[Path], wanted: set[tuple[str, str]], out: Path) -> None:
    """It does less than an export: it neither shuffles nor waits for the disk."""
    out.mkdir()
    with webdataset.ShardWriter(f"{out}/%05d.tar", maxcount=SHARD_SIZE, encoder=False, verbose=0) as writer:
        for sample in read(shards):
            if name_of(sample) in wanted:
                writer.write(sample)


def payloads(folder: Path) -> Counter[bytes]:
    samples = read(sorted(folder.glob("*.tar")))
    fields = (sorted(item for item in sample.items() if not item[0].startswith("__")) for sample in samples)
    return Counter(
        hashlib.sha256(b"".join(name.encode() + data for name, data in f)).digest() for f in fields
    )


def web_sized(shards: list[Path], path: Path) -> list[Path]:
    """One shard of the photos at 512 pixels, each with a caption and JSON, as img2dataset writes them."""
    with webdataset.TarWriter(str(path), encoder=False) as writer:
        for number, sample in enumerate(itertools.islice(read(shards), 750)):
            image = io.BytesIO()
            Image.open(io.BytesIO(sample["jpg"])).resize((512, 512)).save(image, "JPEG", quality=95)
            about = json.dumps({"width": 512, "height": 512, "status": "success"}).encode()
            writer.write(
                {"__key__": f"{number:09}", "jpg": image.getvalue(), "txt": b"a bird", "json": about}
            )
    return [path]


def copied(shards: list[Path], folder: Path) -> list[Path]:
    folder.mkdir()
    return [shutil.copy(shard, folder / f"{number:05}.tar") for number, shard in enumerate(shards * COPIES)]


def seconds(job: Callable[[], object], *outputs: Path) -> float:
    for output in outputs:
        shutil.rmtree(output, ignore_errors=True)
    os.sync()  # so that no job waits for what the one before left unwritten
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def compare(shards: list[Path], share: float, scratch: Path, repeats: int) -> list[str]:
    names = [name_of(sample) for sample in read(shards)]
    wanted = random.Random(0).sample(names, int(share * len(names)))
    manifest = dataselect.Manifest(pa.table(list(zip(*wanted, strict=True)), ["shard", "key"]))
    theirs, ours, work = scratch / "theirs", scratch / "ours", scratch / "work"

    def loop() -> None:
        usual_loop(shards, set(wanted), theirs)

    def export() -> None:
        dataselect.filter(shards, within=manifest, output=f"{ours}/", shard_size=SHARD_SIZE, work=work)

    rounds = [
        (seconds(loop, theirs), seconds(export, ours, work), seconds(export, ours)) for _ in range(repeats)
    ]
    assert payloads(ours) == payloads(theirs)
    usual, unseen, indexed = (len(wanted) / min(times) for times in zip(*rounds, strict=True))
    return [f"{usual:,.0f}", f"{indexed:,.0f}", f"{indexed / usual:.1f}×", f"{unseen / usual:.1f}×"]


def main() -> None:
    options = parser(__doc__).parse_args()
    cub, flickr = (sorted((options.data / name).glob("train-*.tar")) for name in ("cub", "flickr"))
    print_header("pool", "kept", "loop, samples/s", "export, samples/s", "ratio", "ratio with indexing")
    with tempfile.TemporaryDirectory() as scratch:
        for name, shards in {
            "Flickr": flickr,
            "CUB at 512 pixels": web_sized(cub, Path(scratch, "a")),
        }.items():
            pool = copied(shards, Path(scratch, name))
            for share in (0.3, 1.0):
                print_row(name, f"{share:.0%}", *compare(pool, share, Path(scratch), options.seeds))


if __name__ == "__main__":
    main()

"""Shard export beside a webdataset read-and-write loop, on the same samples in the same run."""

import argparse
import hashlib
import io
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import webdataset
from PIL import Image

import dataselect

SHARD_SIZE = 1000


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


def web_sized(shards: list[Path], folder: Path) -> list[Path]:
    """The photos at 512 pixels, each with a caption and JSON, as img2dataset writes them."""
    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxcount=500, encoder=False, verbose=0) as writer:
        for number, sample in enumerate(read(shards)):
            image = io.BytesIO()
            Image.open(io.BytesIO(sample["jpg"])).resize((512, 512)).save(image, "JPEG", quality=95)
            about = json.dumps({"width": 512, "height": 512, "status": "success"}).encode()
            writer.write(
                {"__key__": f"{number:09}", "jpg": image.getvalue(), "txt": b"a bird", "json": about}
            )
    return sorted(folder.glob("*.tar"))


def seconds(job: Callable[[], object], *outputs: Path) -> float:
    for output in outputs:
        shutil.rmtree(output, ignore_errors=True)
    os.sync()  # so that no job waits for what the one before left unwritten
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def compare(shards: list[Path], share: float, scratch: Path, repeats: int) -> str:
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
    usual, unseen, indexed = (len(wanted) / statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = f"{indexed / usual:.1f}× | {unseen / usual:.1f}×"
    return f"{share:.0%} | {usual:,.0f} | {indexed:,.0f} | {ratios}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    pools = {name: sorted((arguments.data / name).glob("train-*.tar")) for name in ("cub", "flickr")}
    with tempfile.TemporaryDirectory() as scratch:
        pools["cub at 512 pixels"] = web_sized(pools["cub"], Path(scratch, "web"))
        print("| pool | kept | loop, samples/s | export, samples/s | ratio | with indexing |")
        for name, shards in pools.items():
            for share in (0.3, 1.0):
                print(f"| {name} | {compare(shards, share, Path(scratch), arguments.repeats)} |", flush=True)


if __name__ == "__main__":
    main()

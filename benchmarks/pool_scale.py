"""CPU time of looking at a large pool: listing shards, and joining their indexes into the catalog.

python benchmarks/pool_scale.py [--shards 100000] [--rows 2000000]
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dataselect.pool import index, sources
from dataselect.pool.catalog import write_catalog
from dataselect.pool.model import Annotations, Shard

ROWS_PER_FILE = 100_000


def timed[Output](name: str, action: Callable[[], Output]) -> Output:
    start = time.process_time()
    output = action()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"| {name} | {time.process_time() - start:.2f} s | {peak:,} MB |", flush=True)
    return output


def listing(folder: Path, count: int, ending: str) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:06}.{ending}").touch()
    timed(f"`os.scandir` and `stat`, {count:,} files", lambda: [f.stat().st_size for f in os.scandir(folder)])
    timed(f"Scan a folder of {count:,} .{ending} files", lambda: sources.scan([str(folder)]))


def rows(start: int, count: int) -> pa.Table:
    numbers = pa.array(np.arange(start, start + count))
    keys = pc.utf8_lpad(numbers.cast(pa.string()), 9, "0")
    captions = pc.binary_join_element_wise("a photo of the thing that is numbered", keys, "on a table", " ")
    return pa.table({"key": keys, "caption": captions, "width": numbers})


def write_indexes(folder: Path, shards: list[Shard]) -> list[tuple[Shard, Path]]:
    paths = [folder / f"{shard.name}.index" for shard in shards]
    for shard, path in zip(shards, paths, strict=True):
        index.write_index(index.index_shard(shard), path)
    return list(zip(shards, paths, strict=True))


def cataloguing(folder: Path, files: int, each: int) -> list[tuple[Shard, Path]]:
    folder.mkdir()
    for number in range(files):
        pq.write_table(rows(number * each, each), folder / f"{number:06}.parquet")
    size = f"{files:,} files of {each:,} rows"
    shards = list(sources.scan([str(folder)]).shards)
    indexes = timed(f"Index {size}, without images", lambda: write_indexes(folder, shards))
    timed(f"Catalog {size}", lambda: write_catalog(indexes, Annotations(), folder / "catalog"))
    return indexes


def joining(folder: Path, indexes: list[tuple[Shard, Path]], count: int) -> None:
    order = np.random.default_rng(0).permutation(count)
    names = pc.binary_join_element_wise("images/", rows(0, count)["key"].take(order), ".jpg", "")
    pyarrow.csv.write_csv(pa.table({"file": names, "label": order % 1000}), folder / "labels.csv")
    annotations = Annotations(metadata=(str(folder / "labels.csv"),))
    title = "The same with a shuffled label table of `images/KEY.jpg`"
    timed(title, lambda: write_catalog(indexes, annotations, folder / "catalog"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=2_000_000)
    options = parser.parse_args()
    print("| | CPU time | peak memory so far |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), max(options.rows // ROWS_PER_FILE, 1)
        listing(folder / "tars", options.shards, "tar")
        listing(folder / "images", options.shards, "jpg")
        cataloguing(folder / "many", options.shards // 10, 10)
        joining(folder, cataloguing(folder / "long", files, ROWS_PER_FILE), files * ROWS_PER_FILE)


if __name__ == "__main__":
    main()

"""`filter --dedup` on real images with planted near-copies, beside ImageHash's perceptual hash.

A fifth of each pool is planted. Recall is the share of planted copies that end in their original's group.
Precision is the share of dropped images whose kept one has the same origin, so the copies that a data set
brings by itself count as mistakes; "own" is their number. The hash gets its best threshold for each set.
"""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from common import parser, print_header, print_row
from duplicates_copies import KINDS, put_copies, put_images, read_images
from PIL import Image

import dataselect
from dataselect.stages.run import open_run

SETS = ("cub", "caltech", "cifar10n", "flickr")


def ours(pool, work):
    """For each image, the one that is kept in its place."""
    groups = pq.read_table(dataselect.filter(pool, dedup=True, work=work).summary["duplicates"]).to_pylist()
    with open_run("benchmark", pool, {"work": work}) as run:
        names = run.catalog.table(["shard", "key"]).to_pylist()
    rows = {(name["shard"], name["key"]): row for row, name in enumerate(names)}
    kept, first = np.arange(len(rows)), {}
    for member in groups:
        row = rows[member["shard"], member["key"]]
        kept[row] = first.setdefault(member["group"], row)
    return kept


def hash_distances(images):
    import imagehash

    bits = np.array([imagehash.phash(Image.open(io.BytesIO(data))).hash.ravel() for data in images])
    hashes = np.packbits(bits, 1).view(np.uint64).ravel()
    return np.array([np.bitwise_count(hashes ^ each) for each in hashes])


def by_hash(distances, threshold):
    """Each image that is still free takes the free ones within the threshold."""
    kept = np.full(len(distances), -1)
    for row in range(len(kept)):
        if kept[row] < 0:
            kept[(distances[row] <= threshold) & (kept < 0)] = row
    return kept


def judge(kept, origins):
    """Precision, whether each planted copy was found, and the originals that were merged."""
    dropped, planted = kept != np.arange(len(kept)), origins != np.arange(len(kept))
    precision = (origins[kept] == origins)[dropped].mean()
    return precision, (kept == kept[origins])[planted], (~planted).sum() - len(set(kept[~planted]))


def f1(kept, origins):
    precision, found, _ = judge(kept, origins)
    return 2 * precision * found.mean() / (precision + found.mean())


def trial(images, seed, folder):
    random = np.random.default_rng(seed)
    sources = random.integers(len(images), size=len(images) // 4)
    put_images(folder / "pool/0.parquet", images)
    copies = put_copies(folder / "pool/1.parquet", images, sources, random)
    origins, started = np.concatenate([np.arange(len(images)), sources]), time.perf_counter()
    precision, found, own = judge(ours(folder / "pool", folder / "work"), origins)
    between = time.perf_counter()
    distances = hash_distances(images + copies)
    seconds = between - started, time.perf_counter() - between
    hashed = max((by_hash(distances, bits) for bits in range(4, 20, 2)), key=lambda kept: f1(kept, origins))
    their_precision, their_found, _ = judge(hashed, origins)
    kinds = [found[kind :: len(KINDS)].mean() for kind in range(len(KINDS))]
    shares = [precision, found.mean(), *kinds, their_precision, their_found.mean()]
    return [*(100 * share for share in shares), own, *(len(origins) / each for each in seconds)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=SETS)
    options = arguments.parse_args()
    print_header(
        "",
        "precision",
        "recall",
        *KINDS,
        "pHash precision",
        "pHash recall",
        "own",
        "images/s",
        "pHash images/s",
    )
    for name in options.sets:
        images, figures = read_images(options.data / name / "train-*"), []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                figures.append(trial(images, seed, Path(folder)))
        columns = np.transpose(figures)
        print_row(name, *columns[:-3], *(f"{np.median(column):,.0f}" for column in columns[-3:]))


if __name__ == "__main__":
    main()

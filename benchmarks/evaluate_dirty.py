"""A dirty CUB pool: `filter --mimic --dedup` and then `rank`, against `rank` on the clean pool.

Bursts of near-copies make up 20 % of the pool. Per seed, 20 % of the originals get a random wrong label,
which their copies share. Probes learn from the labels as they are in the dirty pool, and are scored by
balanced accuracy on the clean test set. ResNet-18 has no part in the filter or the ranking.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import parser, print_header, print_row
from duplicates_copies import put_copies, read_images
from quality_sets import own_cub

import dataselect
from dataselect.stages.run import open_run

DIRT, BURSTS = 0.2, 400
RATIOS = (0.1, 0.3)
CLEANINGS = {
    "dirty, `rank` alone": {},
    "`--dedup`, `rank`": {"dedup": True},
    "`--mimic`, `rank`": {"mimic": True},
    "`--mimic --dedup`, `rank`": {"mimic": True, "dedup": True},
    "a perfect filter, `rank`": {"where": "given = cls"},  # the copies have no `cls`
}


def put_dirty(data, folder):
    """Returns the original of each sample."""
    images, random = read_images(data / "cub/train-*"), np.random.default_rng(0)
    sources = random.choice(random.choice(len(images), BURSTS, False), round(len(images) * DIRT / (1 - DIRT)))
    put_copies(own_cub(data, folder) / "with-copies.parquet", images, sources, random)
    return np.concatenate([np.arange(len(images)), sources])


def put_labels(pool, origins, seed, work):
    with open_run(
        "benchmark", pool, {"work": work, "metadata": "", "label": "cls", "class_names": ""}
    ) as run:
        table = run.catalog.table(["shard", "key", "label"])
    labels, random = np.array(table["label"].drop_null()), np.random.default_rng(seed)
    wrong, classes = random.permutation(len(labels)) < DIRT * len(labels), labels.max() + 1
    labels = (labels + wrong * random.integers(1, classes, len(labels))) % classes
    path = pool.with_name(f"dirty-labels-{seed}.parquet")
    pq.write_table(table.select(["shard", "key"]).append_column("given", pa.array(labels[origins])), path)
    return path


def scores(pool, counts, within, options):
    """Per count, of the ranking and of random subsets of the pool."""
    manifests = [
        dataselect.rank(pool, count=count, within=within, work=options.work).manifest for count in counts
    ]
    outcome = dataselect.evaluate(
        manifests, test=options.data / "cub/test-*", model=options.model, whole_pool=False, work=options.work
    )
    compared = outcome.summary["evaluation"]["manifests"]
    return [[np.mean(each[arm]["metrics"]["balanced"]) for each in compared] for arm in ("subset", "random")]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="resnet18")
    options = arguments.parse_args()
    work, pool = options.work, options.work / "cub-dirty"
    origins = put_dirty(options.data, pool)
    counts = [int(ratio * (origins.max() + 1)) for ratio in RATIOS]
    clean, random = scores(own_cub(options.data, work / "cub-clean"), counts, None, options)
    found = {name: [] for name in CLEANINGS}
    for seed in range(options.seeds):
        labels = {"metadata": put_labels(pool, origins, seed, work), "label": "given"}
        for name, rules in CLEANINGS.items():
            kept = dataselect.filter(
                pool, **rules, **labels, class_names=options.data / "cub/classes.txt", work=work
            )
            found[name].append(scores(pool, counts, kept.manifest, options)[0])
    print_header("", *(f"{count:,} kept" for count in counts))
    print_row("clean, `rank`", *clean)
    print_row("clean, random", *random)
    for name, figures in found.items():
        print_row(name, *np.transpose(figures))


if __name__ == "__main__":
    main()

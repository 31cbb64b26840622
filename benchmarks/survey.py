"""Every command in turn on a new pool, through the CLI and from Python, on each input format.

    python benchmarks/survey.py --samples 100
    python benchmarks/survey.py --samples 200000 --formats tar --through cli

The backbone is tiny, so that it hides nothing else. Images are blends of two of CIFAR-10's. Cells are seconds
on the clock, and for the CLI its peak memory. From Python, the commands share one new process.
"""

import io
import multiprocessing
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import parser, print_header, print_row
from nights import write_backbone
from PIL import Image

import dataselect

SHARD = 5000
# Each command's function, its arguments and its options.
COMMANDS = {
    "index (`filter --where`)": ("filter", ["pool"], {"where": "width >= 32", "output": "all.parquet"}),
    "`extract`": ("extract", ["pool"], {"backbone": "backbone"}),
    "`train-sae`": ("train_sae", [], {}),
    "`encode`": ("encode", [], {}),
    "`build-graph`": ("build_graph", [], {}),
    "`rank`": ("rank", [], {"ratio": 0.3, "output": "keep.parquet"}),
    "`rank`, another ratio": ("rank", [], {"ratio": 0.1, "output": "less.parquet"}),
    "`mimic-train`": ("mimic_train", [], {"model": "backbone"}),
    "`filter --mimic`": ("filter", [], {"mimic": True, "output": "clean.parquet"}),
    "`filter --dedup`": ("filter", [], {"dedup": True, "output": "single.parquet"}),
    "`filter -o DIR/`": ("filter", [], {"within": "keep.parquet", "output": "subset/"}),
    "`evaluate`": ("evaluate", ["keep.parquet"], {"test": "test", "model": "backbone"}),
    "`report`": ("report", ["keep.parquet"], {"output": "report.html"}),
    "`status`": ("status", [], {}),
    "`clean`": ("clean", [], {}),
}


def blends(data, count, seed):
    """JPEGs, each with its stronger parent's label and a tint by which even this backbone can tell it."""
    real, random = pq.read_table(sorted((data / "cifar10n").glob("train-*"))[0]), np.random.default_rng(seed)
    images = [np.array(Image.open(io.BytesIO(image["bytes"]))) for image in real["image"].to_pylist()]
    labels, tints = real["label"].to_pylist(), np.random.default_rng(0).integers(100, size=(10, 3))
    for first, second in random.integers(len(images), size=(count, 2)):
        blend = (0.35 * images[first] + 0.25 * images[second] + tints[labels[first]]).astype(np.uint8)
        Image.fromarray(blend).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue(), labels[first]


def write_tar(path, samples):
    with tarfile.open(path.with_suffix(".tar"), "w") as tar:
        for key, (image, label) in enumerate(samples):
            for field, data in (("jpg", image), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{key:05}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_parquet(path, samples):
    pq.write_table(
        pa.table(list(zip(*samples, strict=True)), ["image", "label"]), path.with_suffix(".parquet")
    )


def write_folder(path, samples):
    for key, (image, label) in enumerate(samples):
        (path.parent / str(label)).mkdir(exist_ok=True)
        (path.parent / str(label) / f"{path.name}-{key:05}.jpg").write_bytes(image)


FORMATS = {"tar": write_tar, "parquet": write_parquet, "folder": write_folder}


def write_pool(folder, write, data, count, seed):
    folder.mkdir()
    for start in range(0, count, SHARD):
        write(folder / f"{start // SHARD:05}", list(blends(data, min(SHARD, count - start), [seed, start])))


def through_cli(name, arguments, options):
    words = [sys.executable, "-m", "dataselect_cli", name.replace("_", "-"), *arguments, "--quiet"]
    words += [f"--{option}" + ("" if value is True else f"={value}") for option, value in options.items()]
    started, silence = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, used = os.wait4(os.posix_spawn(sys.executable, words, os.environ, file_actions=silence), 0)
    assert status == 0, words
    return f"{time.perf_counter() - started:.1f} s, {used.ru_maxrss / 1e6:.1f} GB"


def through_python(name, arguments, options):
    started = time.perf_counter()
    getattr(dataselect, name)(*arguments, **options)
    return f"{time.perf_counter() - started:.1f} s"


WAYS = {"cli": through_cli, "python": through_python}


def survey(folder, way):
    os.chdir(folder)
    os.environ["DATASELECT_WORK"] = f"work-{way}"
    return [WAYS[way](*command) for command in COMMANDS.values()]


def main():
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=100)
    options.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options.add_argument("--through", nargs="+", choices=WAYS, default=list(WAYS))
    arguments, columns = options.parse_args(), {}
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            write_backbone(Path(folder, "backbone"))
            for seed, (part, count) in enumerate((("pool", arguments.samples), ("test", 100))):
                write_pool(Path(folder, part), FORMATS[name], arguments.data, count, seed)
            for way in arguments.through:
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    columns[f"{name}, {way}"] = process.apply(survey, (folder, way))
    print_header(f"{arguments.samples:,} samples", *columns)
    for row in zip(COMMANDS, *columns.values(), strict=True):
        print_row(*row)


if __name__ == "__main__":
    main()

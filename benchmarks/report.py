"""The time, memory and size of `report`: on CUB, and as a pool of made-up concepts grows."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import parser, print_header, print_row
from PIL import Image
from scipy import sparse

import dataselect
from dataselect.drawings import draw_pool
from dataselect.reporting.tally import draw_subsets, tally
from dataselect.stages.choosing import Scope
from dataselect.stages.encode import Encoded
from dataselect.stages.recipe import Recipe
from dataselect.stages.report_concepts import concept_blocks
from dataselect.stages.run import open_run
from dataselect.stages.train_sae import WEIGHTS, sae_step
from dataselect.threads import ordered_map, usable_cores
from dataselect.work.parts import PartWriter

OWN_RESULTS = ("heat-maps", "test-concepts", "patch-means")
LATENTS, SHARD = 4096, 10_000  # as many latents as CUB's SAE has


def measure(title, manifest, work, first=True):
    """The real command, from its start to its exit. A `first` run finds nothing of an earlier report."""
    for stage in OWN_RESULTS if first else ():
        shutil.rmtree(work / stage, ignore_errors=True)
    page = manifest.with_suffix(".html")
    command = [sys.executable, "-m", "dataselect_cli", "report", manifest, "-o", page, "--work", work, "-q"]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*command, "--no-build"], stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    print_row(
        title,
        time.perf_counter() - started,
        usage.ru_utime + usage.ru_stime,
        page.stat().st_size / 1e6,
        f"{usage.ru_maxrss / 1e6:.2f}",
    )


def cub(data, work, scratch):
    manifest = scratch / "cub.parquet"
    dataselect.rank(f"{data}/cub/train-*", ratio=0.3, output=manifest, work=work)
    unevaluated = Path(
        dataselect.rank(f"{data}/cub/train-*", count=1225, output=scratch / "plain.parquet", work=work).path
    )
    measure("CUB", unevaluated, work)
    dataselect.evaluate(manifest, test=f"{data}/cub/test-*", model="resnet18", work=work)
    measure("CUB, after `evaluate`", manifest, work)
    measure("the same again", manifest, work, first=False)


def made_up_pool(folder, samples):
    """Small drawings in 100 classes. Only the concepts are made up; the heat maps are computed for real."""
    folder.mkdir()
    tiny = []
    for _, jpg in draw_pool(0):
        Image.open(io.BytesIO(jpg)).resize((32, 32)).save(buffer := io.BytesIO(), "JPEG")
        tiny.append(buffer.getvalue())
    for shard in range(samples // SHARD):
        picks = np.random.default_rng(shard).integers(len(tiny), size=SHARD)
        pq.write_table(
            pa.table({"jpg": [tiny[at] for at in picks], "label": picks % 100}),
            folder / f"{shard:04}.parquet",
        )


def store_concepts(pool, sae, work):
    """Rows with about 900 active latents, as real ones have, and a long tail."""
    dataselect.train_sae(pool, saved=sae, work=work)
    generator, chances = np.random.default_rng(0), np.geomspace(1, 0.011, LATENTS)
    patterns = [np.flatnonzero(generator.random(LATENTS) < chances).astype(np.uint16) for _ in range(5000)]
    values = generator.exponential(size=1 << 20).astype(np.float16) + np.float16(0.1)
    with open_run("benchmark", pool, {"work": work}) as run:
        store = Encoded.describe(run, Recipe.remembered(run), Scope().candidates(run)).store
        for entry, rows in store.selection.by_shard():
            run.work.lock_file(store.result(entry))
            writer = PartWriter(store.folder(entry), lambda: True)
            for key, start in zip(
                entry.keys(rows), generator.integers(len(values) - LATENTS, size=SHARD), strict=True
            ):
                latents = patterns[start % len(patterns)]
                writer.add({"key": key, "latents": latents, "values": values[start : start + len(latents)]})
            writer.flush()
            run.work.finish(store.result(entry), {"samples": len(rows), "rejects": {}})
    return store


def compare_passes(store, workers):
    """Seconds of the report's pass, and of the same sums by SciPy, which finds no top images."""
    bits = draw_subsets(np.arange(len(store.selection)) % 10 < 3, None, 0, np.zeros)

    def by_scipy(block):
        positions, rows = block
        matrix = sparse.csr_array((rows.values, rows.latents, rows.offsets), (len(rows), LATENTS))
        return matrix.T @ np.unpackbits(bits[positions], axis=1).astype(np.float32)

    tally([next(concept_blocks(store, LATENTS))], bits, LATENTS)  # loads the kernels
    started = time.perf_counter()
    ours = tally(concept_blocks(store, LATENTS), bits, LATENTS, workers)
    between = time.perf_counter()
    theirs = sum(ordered_map(by_scipy, concept_blocks(store, LATENTS), workers))
    ended = time.perf_counter()
    assert np.allclose(ours.random, theirs[:, 1:].T, rtol=1e-3)
    return between - started, ended - between


def growing(data, work, scratch, sizes):
    dataselect.rank(f"{data}/cub/train-*", count=1, backbone="dinov2-small", work=work)  # its SAE has LATENTS
    with open_run("benchmark", f"{data}/cub/train-*", {"work": work}) as run:
        sae = run.folder(sae_step(run, Recipe.remembered(run))) / WEIGHTS
    for samples in sizes:
        pool, own = scratch / f"pool-{samples}", scratch / f"work-{samples}"
        made_up_pool(pool, samples)
        store = store_concepts(pool, sae, own)
        dataselect.filter(pool, ratio=0.3, output=(manifest := scratch / "grown.parquet"), work=own)
        measure(f"{samples:,} made-up samples", manifest, own)
    ours, theirs = compare_passes(store, usable_cores())
    print(f"\nThe pass over {samples:,} samples: {ours:.1f} s; SciPy {theirs:.1f} s ({theirs / ours:.1f}×).")


def main():
    options = parser(__doc__)
    options.add_argument("--only", choices=["cub", "growing"])
    options.add_argument(
        "--sizes", type=int, nargs="+", default=[40_000, 400_000], help="multiples of 10,000"
    )
    arguments = options.parse_args()
    print_header("pool", "seconds", "CPU seconds", "page, MB", "peak memory, GB")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "growing":
            cub(arguments.data, arguments.work, Path(scratch))
        if arguments.only != "cub":
            growing(arguments.data, arguments.work, Path(scratch), arguments.sizes)


if __name__ == "__main__":
    main()

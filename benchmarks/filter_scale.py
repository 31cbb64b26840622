"""`filter --where` and cuts of a ranking on DataComp-like metadata, beside DuckDB alone on the same files.

Both sides write the same rows to a Parquet file, with all cores. Times are the best wall time of some turns.
"""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import print_header, print_row

import dataselect
from dataselect.manifests.budget import Budget
from dataselect.manifests.uids import as_hexadecimal
from dataselect.stages import rank
from dataselect.stages.run import open_run
from dataselect.work.results import Result

FILE_ROWS = 500_000
WORDS = "a red old photo of the dog house on stock vector with wedding table and blue free 2019"
CONDITIONS = {
    "numbers": "clip_l14_similarity_score > 0.243 AND least(original_width, original_height) >= 200",
    "text": "length(text) > 30 AND text LIKE '%dog%'",
}
RATIO = 0.3


def write_pool(folder, rows):
    folder.mkdir(parents=True)
    vocabulary = WORDS.split()
    for number, start in enumerate(range(0, rows, FILE_ROWS)):
        random, count = np.random.default_rng(number), min(FILE_ROWS, rows - start)
        words = (pc.take(vocabulary, random.integers(len(vocabulary), size=count)) for _ in range(8))
        columns = {
            "uid": as_hexadecimal(random.bytes(16 * count)).cast(pa.string()),
            "text": pc.binary_join_element_wise(*words, " "),
            "original_width": random.lognormal(6, 0.6, count).astype(np.int64),
            "original_height": random.lognormal(6, 0.6, count).astype(np.int64),
            "clip_l14_similarity_score": random.normal(0.21, 0.065, count).astype(np.float32),
        }
        pq.write_table(pa.table(columns), folder / f"{number:05}.parquet")


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def compare(title, ours, query, folder, turns):
    def theirs():
        with duckdb.connect() as database:
            database.execute("SET enable_progress_bar = false")
            database.execute(f"COPY ({query}) TO '{folder}/theirs.parquet'")

    own, peer = np.min([(seconds(ours), seconds(theirs)) for _ in range(turns)], axis=0)
    uids = [pq.read_table(folder / f"{side}.parquet", columns=["uid"])["uid"] for side in ("ours", "theirs")]
    assert uids[0].cast(pa.string()).equals(uids[1])
    print_row(title, f"{len(uids[0]):,}", f"{own:.2f}", f"{peer:.2f}", f"{own / peer:.2f}×")


def cut(pool, work, ratio, output):
    """What `rank --ratio` does with a finished ranking. These rows have no images, so the order is random."""

    def make(scratch):
        order = np.random.default_rng(0).permutation(len(run.catalog))
        return rank.write_ranking(scratch, run.catalog.everything(), order, 1 / (1 + np.arange(len(order))))

    with open_run("rank", pool, {"work": work}) as run:
        run.make(step := run.step(Result("random-order", 2), make))
        rank._cut(run, step, run.catalog.everything(), Budget.parse(ratio, None), {}, output)


def main(folder, rows, turns):
    pool, work, ours, whole = (folder / name for name in ("pool", "work", "ours.parquet", "ranking.parquet"))
    if not pool.exists():
        write_pool(pool, rows)
    if not whole.exists():
        print(f"Indexing, once: {seconds(lambda: dataselect.filter(pool, count=1, work=work)):.1f} s\n")
        cut(pool, work, None, whole)
    print_header("job", "rows kept", "dataselect, s", "DuckDB, s", "ratio")
    files = f"read_parquet('{pool}/*.parquet', filename = true, file_row_number = true)"
    for name, where in CONDITIONS.items():
        query = f"SELECT filename, file_row_number, uid FROM {files} WHERE {where}"
        job = lambda: dataselect.filter(pool, where=where, output=ours, work=work)  # noqa: B023, E731
        compare(f"`filter --where`, {name}", job, query, folder, turns)
    head = f"FROM '{whole}' WHERE rank <= {int(RATIO * rows)}"
    compare("`rank --ratio`", lambda: cut(pool, work, RATIO, ours), head, folder, turns)
    job = lambda: dataselect.filter(within=whole, ratio=RATIO, output=ours, work=work)  # noqa: E731
    compare("`filter --within RANKING --ratio`", job, head, folder, turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=12_000_000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the pool for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.keep or Path(scratch), options.rows, options.turns)

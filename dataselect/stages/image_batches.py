"""Decoded images for a network that trains: read a window at a time, so memory stays bounded."""

from collections.abc import Iterator

import numpy as np

from dataselect.mimic.batches import WINDOW_ROWS
from dataselect.pool.images import decode
from dataselect.stages.catalog import Catalog, Selection
from dataselect.stages.store import read_images
from dataselect.threads import ordered_map

WINDOW_BYTES = 2 << 30  # of undecoded images
RUNS_PER_WINDOW = 16  # each costs a read of its shard
FOLDER_RUN = 4  # files are as cheap to read in any order, and a folder is often one class


def window_rows(catalog: Catalog) -> int:
    """How many samples are held and shuffled together."""
    sample_bytes = sum(entry.shard.size for entry in catalog.entries) // len(catalog) + 1
    return min(max(WINDOW_BYTES // sample_bytes, 1), WINDOW_ROWS)


def run_length(catalog: Catalog) -> int:
    """How many neighbouring samples go into a window together."""
    in_folders = all(entry.shard.kind == "folder" for entry in catalog.entries)
    return FOLDER_RUN if in_folders else max(window_rows(catalog) // RUNS_PER_WINDOW, 1)


def decoded_batches(
    samples: Selection, window: list[np.ndarray], size: int, workers: int
) -> Iterator[np.ndarray]:
    """uint8 [batch, size, size, 3] for each batch of positions among the samples."""
    wanted = np.sort(np.concatenate(window))
    files = dict(zip(wanted.tolist(), image_files(samples.only(wanted)), strict=True))
    return ordered_map(
        lambda rows: np.stack([decode(files[row], size) for row in rows.tolist()]), window, workers
    )


def image_files(selection: Selection) -> Iterator[bytes]:
    for entry, rows in selection.by_shard():
        keys = entry.keys(rows)
        found = {row["key"]: row["image"] for row in read_images(entry, keys)}
        yield from (found[key] for key in keys)

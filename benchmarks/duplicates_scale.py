"""How the search for copies grows with the pool: time, memory and recall, without the decoding.

CUB's images and a planted copy of each are hidden among fillers. A filler is the thumbnail of one Caltech
image laid over that of another, each turned or mirrored.
"""

import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import parser, print_header, print_row
from duplicates_copies import KINDS, near_copy, read_images

from dataselect.duplicates.groups import find_groups
from dataselect.duplicates.search import Finder
from dataselect.duplicates.thumbnails import Thumbnails, shrink
from dataselect.graph.classes import blocks
from dataselect.progress import Silent
from dataselect.threads import usable_cores
from dataselect.work.scratch import allocate

PLANTED = 2000


def shrunk(images):
    thumbnails = Thumbnails.empty(len(images))
    for row, data in enumerate(images):
        thumbnails.put(row, shrink(data))
    return thumbnails


def variants(planes):
    turned = [np.rot90(planes, turns, (-2, -1)) for turns in range(4)]
    return np.concatenate([*turned, *(each[..., ::-1] for each in turned)]) // 2


def hidden(planted, parts, count, allocate):
    thumbnails, random = Thumbnails.empty(count, allocate), np.random.default_rng(0)
    thumbnails.put(np.arange(len(planted)), vars(planted))
    halves = {"fine": variants(parts.fine), "coarse": variants(parts.coarse)}
    for rows in blocks(np.arange(len(planted), count), 4096):
        first, second = random.integers(8 * len(parts), size=(2, len(rows)))
        mixed = {name: planes[first] + planes[second] for name, planes in halves.items()}
        thumbnails.put(rows, {**mixed, "sizes": np.full((len(rows), 3), 100)})
    return thumbnails


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    options, random = arguments.parse_args(), np.random.default_rng(0)
    images = read_images(options.data / "cub/train-*")[:PLANTED]
    planted = shrunk(images + [near_copy(data, KINDS[row % 4], random) for row, data in enumerate(images)])
    parts = shrunk(read_images(options.data / "caltech/train-*"))
    print_header("images", "seconds", "images/s", "recall", "peak GB, mapped files included")
    for count in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            mapped = partial(allocate, Path(folder))
            thumbnails, started = hidden(planted, parts, count, mapped), time.perf_counter()
            centres = find_groups(Finder(thumbnails, usable_cores(), Silent(), mapped))
        seconds, found = time.perf_counter() - started, centres[:PLANTED] == centres[PLANTED : 2 * PLANTED]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print_row(f"{count:,}", seconds, f"{count / seconds:,.0f}", 100 * found.mean(), peak)


if __name__ == "__main__":
    main()

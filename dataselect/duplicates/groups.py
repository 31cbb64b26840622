"""Groups of copies, each around its best image."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from dataselect.arrays import Checkpoint
from dataselect.duplicates.likeness import THRESHOLD, likeness
from dataselect.duplicates.search import NEIGHBORS, Finder
from dataselect.duplicates.thumbnails import Thumbnails

MOST_ROUNDS = 8


def quality(sizes: np.ndarray) -> np.ndarray:
    """Each image's place from the best: most pixels, then most bytes, then the earliest."""
    return np.argsort(np.lexsort((-sizes[:, 2], -sizes[:, 0] * sizes[:, 1])))


def find_groups(finder: Finder, checkpoint: Checkpoint | None = None) -> np.ndarray:
    """Each image's group, named by its centre: the best image in it, of which every other is a copy."""
    rows, alike = np.arange(len(finder.thumbnails)), finder.first_alike
    places, distinct = quality(finder.thumbnails.sizes), finder.distinct
    pairs = np.concatenate(
        [
            np.stack([rows, alike], 1)[alike != rows],
            finder.pairs(distinct, distinct, "duplicates", checkpoint),
        ]
    )
    centres = gather(finder.thumbnails, pairs, places)
    # A tight cluster in a burst has only its own members for neighbours, but the centres find each other.
    for _ in range(MOST_ROUNDS):
        crowded = np.flatnonzero(np.bincount(centres) > NEIGHBORS // 2)
        if len(crowded) < 2 or not len(more := finder.pairs(crowded, crowded, "bursts")):
            break
        pairs = np.concatenate([pairs, more])
        centres = gather(finder.thumbnails, pairs, places)
    return centres


def gather(thumbnails: Thumbnails, pairs: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From the best down, each free image takes the linked ones that are copies of itself.

    A copy's copy must pass the same test, so the frames of a slow pan do not chain into one group.
    """
    count = len(places)
    ends = (pairs.ravel(), pairs[:, ::-1].ravel())
    links = sparse.csr_array((np.ones(pairs.size, bool), ends), (count, count))
    centres, linked = np.full(count, -1), np.unique(pairs)

    def free_beside(rows: Iterable[int]) -> np.ndarray:
        near = np.concatenate([links.indices[links.indptr[row] : links.indptr[row + 1]] for row in rows])
        return np.unique(near[centres[near] < 0])

    for centre in linked[np.argsort(places[linked])]:
        if centres[centre] >= 0:
            continue
        centres[centre] = centre
        centres[taken := free_beside([centre])] = centre
        while len(taken) and len(near := free_beside(taken)):
            taken = near[likeness(thumbnails, np.full(len(near), centre), near) >= THRESHOLD]
            centres[taken] = centre
    return np.where(centres < 0, np.arange(count), centres)

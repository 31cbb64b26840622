"""Caption pools: a shared space for frozen image and caption features, and Recall@1 in it."""

import numpy as np
from scipy import linalg

from dataselect.evaluation.probe import Probe, penalised, unit, unit_blocks
from dataselect.graph.classes import blocks
from dataselect.progress import Advance, ignore

RIDGE = 2.0
SHARED_WIDTH = 256
SIMILARITIES_AT_A_TIME = 1 << 24


def fit_matcher(
    images: np.ndarray, captions: np.ndarray, rows: np.ndarray, advance: Advance = ignore
) -> tuple[Probe, Probe]:
    """Ridge CCA over `rows`: a map for each side, with every direction weighted by its correlation.

    Only the pairs tie the sides together, so a CLIP model's own alignment is no help.
    """
    width = images.shape[1]
    origin = np.concatenate([unit(images[rows.min()]), unit(captions[rows.min()])])
    scatter, total = np.zeros((len(origin),) * 2), np.zeros(len(origin))
    for block, values in unit_blocks(images, rows):
        pairs = np.hstack([values, unit(captions[block])]) - origin
        scatter += pairs.T @ pairs
        total += pairs.sum(0)
        advance(len(block))
    scatter -= np.outer(total, total) / len(rows)
    mean, sides = origin + total / len(rows), (slice(None, width), slice(width, None))
    left, right = (_whitening(penalised(scatter[side, side], len(rows), RIDGE)) for side in sides)
    u, correlations, vt = np.linalg.svd(left @ scatter[sides] @ right.T, full_matrices=False)
    weights = [(correlations[:, None] * each)[:SHARED_WIDTH] for each in (u.T @ left, vt @ right)]
    of_images, of_captions = (
        Probe(weight.astype(np.float32), (-weight @ mean[side]).astype(np.float32))
        for weight, side in zip(weights, sides, strict=True)
    )
    return of_images, of_captions


def _whitening(scatter: np.ndarray) -> np.ndarray:
    return linalg.solve_triangular(np.linalg.cholesky(scatter), np.eye(len(scatter)), lower=True)


def nearest(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """For each query, the gallery's row of the highest cosine."""
    gallery = unit(gallery)
    parts = blocks(queries, max(SIMILARITIES_AT_A_TIME // len(gallery), 1))
    return np.concatenate([(part @ gallery.T).argmax(1) for part in parts]).astype(np.int32)


def hits(found: np.ndarray, *identities: np.ndarray) -> np.ndarray:
    """Whether each pair found itself, or a pair with the same image or the same caption."""
    return np.any([ids[found] == ids for ids in identities], axis=0)

"""Typical picks: a soft facility location on the neighbour graph, and the turns that it gets."""

import numpy as np

from dataselect.arrays import Graph
from dataselect.ranking.edges import Bursts, pointing_at
from dataselect.ranking.objectives import Coverage
from dataselect.ranking.utilities import LOG

SHARPNESS = 4.0
"""Affinity falls to e⁻⁴ at the graph's reach."""

SATURATION = 0.02
"""The affinity at which a sample starts to count as served."""

TYPICAL_FIRST = 6
"""So many picks of each class are typical before coverage gets a turn."""

UNLABELLED_SHARE = 0.5

LEAST_DISTINCTNESS = 0.1


def distinctness(graph: Graph, reach: float, bursts: Bursts) -> np.ndarray:
    """w_t: how much nearer t's two nearest neighbours are than its farthest, in units of the reach.

    One of a rare kind has a few close neighbours and then far ones. In a crowd all are close, and around
    an outlier all are far, so neither weighs much. Copies are not neighbours here, and share one weight.
    """
    others = (graph.neighbors >= 0) & (bursts.ids[graph.neighbors] != bursts.ids[:, None])
    nearest = others & (others.cumsum(1, dtype=np.int16) <= 2)
    near = np.sum(graph.similarities, 1, where=nearest) / np.maximum(nearest.sum(1), 1)
    far = np.min(graph.similarities, 1, where=others, initial=1)
    return bursts.shares * (LEAST_DISTINCTNESS + (near - far).clip(min=0) / reach)


def typical_objective(graph: Graph, reach: float, weights: np.ndarray) -> Coverage:
    """T(S) = Σ_t w_t log(1 + Σ_{i∈S} K_ti / ε): coverage again, of samples where the other has concepts.

    K_ti is t's affinity to itself and its neighbours, divided by √(d_t d_i) where d is the affinity that
    a sample receives. Unlike the maximum in facility location, the log still pays for a second pick near
    t, so picks follow the pool's density where a maximum would soon turn to outliers.
    """
    count = len(weights)
    affinity = np.exp(SHARPNESS * (graph.similarities - 1) / reach)
    offsets, clients, affinity = pointing_at(graph.neighbors, affinity, np.ones(count, np.float32))
    roots = np.sqrt(np.add.reduceat(affinity, offsets[:-1]))
    values = affinity / (SATURATION * np.repeat(roots, np.diff(offsets)) * roots[clients])
    return Coverage(np.arange(count), offsets, clients, values, LOG, weights, np.zeros(count), np.ones(count))


def turns_at_share(share: float, count: int) -> np.ndarray:
    """Which of `count` picks are typical ones: the first, then evenly at the given share."""
    return _turns(share * np.arange(1, count + 1))


def turns_by_confusion(confusion: float, count: int) -> np.ndarray:
    """A class's first picks are typical. After them the share falls to a level that `confusion` sets.

    While a class has few examples, or is hard to tell from others, clear ones teach most. Where classes
    separate easily, perhaps by a shortcut such as the background, more clear ones teach nothing new.
    """
    lasting = np.clip(5 * (confusion - 0.05), 0, 0.9)
    early = (TYPICAL_FIRST / np.maximum(np.arange(1, count + 1), TYPICAL_FIRST)) ** 2
    return _turns(np.cumsum(lasting + (1 - lasting) * early))


def _turns(due: np.ndarray) -> np.ndarray:
    return np.diff(np.ceil(due - 1e-9), prepend=0) > 0

"""Typical picks: a soft facility location on the neighbour graph, and the turns that it gets."""

import numpy as np

from dataselect.arrays import Graph
from dataselect.ranking.edges import pointing_at
from dataselect.ranking.objectives import Coverage
from dataselect.ranking.utilities import LOG

SHARPNESS = 2.0
"""Affinity falls to e⁻² at the graph's reach."""

SATURATION = 0.02
"""The affinity at which a sample starts to count as served."""

TYPICAL_FIRST = 6
"""So many picks of each class are typical before coverage gets a turn."""

UNLABELLED_SHARE = 2 / 3
"""A pool without labels holds an unknown number of kinds, each of which needs clear examples."""


def typical_objective(graph: Graph, reach: float, shares: np.ndarray) -> Coverage:
    """T(S) = Σ_t w_t log(1 + Σ_{i∈S} K_ti / ε): coverage again, of samples where the other has concepts.

    K_ti is t's affinity to itself and its neighbours, divided by √(d_t d_i) where d is the affinity that
    a sample receives. Unlike the maximum in facility location, the log still pays for a second pick near
    t, so picks follow the pool's density where a maximum would soon turn to outliers.
    """
    count = len(shares)
    affinity = np.exp(SHARPNESS * (graph.similarities - 1) / reach)
    offsets, clients, affinity = pointing_at(graph.neighbors, affinity, np.ones(count, np.float32))
    roots = np.sqrt(np.add.reduceat(affinity, offsets[:-1]))
    values = affinity / (SATURATION * np.repeat(roots, np.diff(offsets)) * roots[clients])
    return Coverage(np.arange(count), offsets, clients, values, LOG, shares, np.zeros(count), np.ones(count))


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

"""Set functions with diminishing returns. None of them knows how it is maximised.

An objective is a named tuple of arrays over the samples of one class, numbered from 0. In compiled code,
`gain(objective, i)` is what sample i would add and `add(objective, i)` takes it into the set.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from dataselect.jit import kernel
from dataselect.ranking.utilities import LOG, algebraic_gain, log_gain, weighted_log_gain


class Coverage(NamedTuple):
    """F(S) = Σ_c w_c u(Σ_{i∈S} e_i[c]), for a concave utility u with slope 1 at 0."""

    rows: np.ndarray  # int64 [samples]: where each is in the CSR arrays of e
    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    utility: int
    weights: np.ndarray  # float64 [columns]; empty where every w_c is 1
    mass: np.ndarray  # float64 [columns]: Σ_{i∈S} e_i
    inverse: np.ndarray  # float64 [columns]: 1 / (1 + mass)


def coverage_gain(objective: Coverage, sample: int) -> float:
    row = objective.rows[sample]
    start, stop = objective.offsets[row], objective.offsets[row + 1]
    columns, values = objective.columns[start:stop], objective.values[start:stop]
    if objective.utility != LOG:
        return algebraic_gain(objective.utility, columns, values, objective.weights, objective.mass)
    if len(objective.weights):
        return weighted_log_gain(columns, values, objective.weights, objective.inverse)
    return log_gain(columns, values, objective.inverse)


def coverage_add(objective: Coverage, sample: int) -> None:
    row = objective.rows[sample]
    for at in range(objective.offsets[row], objective.offsets[row + 1]):
        column = objective.columns[at]
        objective.mass[column] += objective.values[at]
        objective.inverse[column] = 1 / (1 + objective.mass[column])


class Facility(NamedTuple):
    """F(S) = Σ_t max_{i∈S} s_ti, over the pairs in a graph."""

    offsets: np.ndarray  # int64 [samples + 1]: CSR from each sample i to the samples t that it can serve
    clients: np.ndarray  # uint32 [pairs]
    similarities: np.ndarray  # float32 [pairs]
    served: np.ndarray  # float64 [samples]: max_{i∈S} s_ti


def facility_gain(objective: Facility, sample: int) -> float:
    total = 0.0
    for at in range(objective.offsets[sample], objective.offsets[sample + 1]):
        total += max(objective.similarities[at] - objective.served[objective.clients[at]], 0.0)
    return total


def facility_add(objective: Facility, sample: int) -> None:
    for at in range(objective.offsets[sample], objective.offsets[sample + 1]):
        client = objective.clients[at]
        objective.served[client] = max(objective.served[client], objective.similarities[at])


class FullFacility(NamedTuple):
    """F(S) = Σ_t max_{i∈S} s_ti, over all pairs."""

    similarities: np.ndarray  # float32 [samples, samples]
    served: np.ndarray  # float64 [samples]


def full_facility_gain(objective: FullFacility, sample: int) -> float:
    total = 0.0
    for client, similarity in enumerate(objective.similarities[sample]):
        total += max(similarity - objective.served[client], 0.0)
    return total


def full_facility_add(objective: FullFacility, sample: int) -> None:
    for client, similarity in enumerate(objective.similarities[sample]):
        objective.served[client] = max(objective.served[client], similarity)


class KCenter(NamedTuple):
    """A sample's gain is its cosine distance to the set. Not submodular, but that too only ever falls."""

    points: np.ndarray  # float32 [samples, width], at length 1
    distances: np.ndarray  # float64 [samples]: to the first `seen` centres
    seen: np.ndarray  # int64 [samples]
    centers: np.ndarray  # int64 [samples]
    chosen: np.ndarray  # int64 [1]: how many centres there are


@kernel(fastmath={"reassoc"})
def cosine_distance(left: np.ndarray, right: np.ndarray) -> float:
    total = np.float32(0)
    for at in range(len(left)):
        total += left[at] * right[at]
    return max(1.0 - float(total), 0.0)


def k_center_gain(objective: KCenter, sample: int) -> float:
    for center in objective.centers[objective.seen[sample] : objective.chosen[0]]:
        distance = cosine_distance(objective.points[sample], objective.points[center])
        objective.distances[sample] = min(objective.distances[sample], distance)
    objective.seen[sample] = objective.chosen[0]
    return objective.distances[sample]


def k_center_add(objective: KCenter, sample: int) -> None:
    objective.centers[objective.chosen[0]] = sample
    objective.chosen[0] += 1


Objective = Coverage | Facility | FullFacility | KCenter

_FORMULAS: dict[type, tuple[Callable[..., float], Callable[..., None]]] = {
    Coverage: (coverage_gain, coverage_add),
    Facility: (facility_gain, facility_add),
    FullFacility: (full_facility_gain, full_facility_add),
    KCenter: (k_center_gain, k_center_add),
}


def gain(objective: Objective, sample: int) -> float:
    return _FORMULAS[type(objective)][0](objective, sample)


def add(objective: Objective, sample: int) -> None:
    _FORMULAS[type(objective)][1](objective, sample)


# Dispatch on the tuple's type while compiling: a kernel that took functions could not be cached on disk.
@overload(gain, strict=False)
def _compiled_gain(objective: Any, sample: Any) -> Callable[..., float]:
    return _FORMULAS[objective.instance_class][0]


@overload(add, strict=False)
def _compiled_add(objective: Any, sample: Any) -> Callable[..., None]:
    return _FORMULAS[objective.instance_class][1]

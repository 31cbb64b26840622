"""Set functions with diminishing returns. None of them knows how it is maximised.

An objective is a named tuple of arrays over the samples of one class, numbered from 0. In compiled code,
`gain(objective, i)` is what sample i would add and `add(objective, i)` takes it into the set.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from dataselect.jit import kernel
from dataselect.ranking.settings import UTILITIES

LOG, SQRT, SATURATING, LINEAR = range(len(UTILITIES))


class Coverage(NamedTuple):
    """F(S) = Σ_c u(Σ_{i∈S} e_i[c]), for a concave utility u with slope 1 at 0."""

    rows: np.ndarray  # int64 [samples]: where each is in the CSR arrays of e
    offsets: np.ndarray
    latents: np.ndarray
    values: np.ndarray
    utility: int
    mass: np.ndarray  # float64 [concepts]: Σ_{i∈S} e_i
    inverse: np.ndarray  # float64 [concepts]: 1 / (1 + mass)


@kernel()
def log_gain(latents: np.ndarray, values: np.ndarray, inverse: np.ndarray) -> float:
    """Σ_c log1p(e[c] / (1 + mass[c])). A sum of logs is the log of a product, so one log serves a row."""
    a = b = c = d = 1.0  # four chains hide the latency of a multiplication
    total = 0.0
    whole = len(values) // 4
    for step in range(whole):
        at = np.uint64(4 * step)
        a *= 1 + values[at] * inverse[latents[at]]
        b *= 1 + values[at + np.uint64(1)] * inverse[latents[at + np.uint64(1)]]
        c *= 1 + values[at + np.uint64(2)] * inverse[latents[at + np.uint64(2)]]
        d *= 1 + values[at + np.uint64(3)] * inverse[latents[at + np.uint64(3)]]
        if a * b * c * d > 1e150:  # four more float32 factors cannot overflow from below this
            total += np.log(a * b * c * d)
            a = b = c = d = 1.0
    for last in range(4 * whole, len(values)):
        a *= 1 + values[last] * inverse[latents[last]]
    return total + np.log(a * b * c * d)


@kernel()
def utility_step(utility: int, mass: float, value: float) -> float:
    """u(mass + value) − u(mass), in forms that do not cancel."""
    if utility == SQRT:  # 2(√(1 + z) − 1)
        return 2 * value / (np.sqrt(1 + mass + value) + np.sqrt(1 + mass))
    if utility == SATURATING:  # z / (1 + z)
        return value / ((1 + mass + value) * (1 + mass))
    return value


def coverage_gain(objective: Coverage, sample: int) -> float:
    row = objective.rows[sample]
    start, stop = objective.offsets[row], objective.offsets[row + 1]
    latents, values = objective.latents[start:stop], objective.values[start:stop]
    if objective.utility == LOG:
        return log_gain(latents, values, objective.inverse)
    total = 0.0
    for at in range(len(values)):
        total += utility_step(objective.utility, objective.mass[latents[at]], values[at])
    return total


def coverage_add(objective: Coverage, sample: int) -> None:
    row = objective.rows[sample]
    for at in range(objective.offsets[row], objective.offsets[row + 1]):
        concept = objective.latents[at]
        objective.mass[concept] += objective.values[at]
        objective.inverse[concept] = 1 / (1 + objective.mass[concept])


class Facility(NamedTuple):
    """F(S) = Σ_t max_{i∈S} s_ti, over the pairs in a graph."""

    offsets: np.ndarray  # int64 [samples + 1]: CSR from each sample i to the samples t that it can serve
    clients: np.ndarray  # int32 [pairs]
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

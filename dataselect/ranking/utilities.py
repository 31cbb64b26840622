"""One sample's gain Σ_c w_c (u(mass[c] + e[c]) − u(mass[c])) under each utility u.

This is where ranking spends its time, so the logarithm has two fast forms. Both keep float64 precision.
"""

import numpy as np

from dataselect.jit import kernel
from dataselect.ranking.settings import UTILITIES

LOG, SQRT, SATURATING, LINEAR = range(len(UTILITIES))

_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_LOG_2 = float(np.log(2))


@kernel()
def log_gain(columns: np.ndarray, values: np.ndarray, inverse: np.ndarray) -> float:
    """Σ_c log1p(e[c] / (1 + mass[c])). A sum of logs is the log of a product, so one log serves a row."""
    a = b = c = d = 1.0  # four chains hide the latency of a multiplication
    whole = len(values) // 4
    for step in range(whole):
        at = np.uint64(4 * step)
        a *= 1 + values[at] * inverse[columns[at]]
        b *= 1 + values[at + np.uint64(1)] * inverse[columns[at + np.uint64(1)]]
        c *= 1 + values[at + np.uint64(2)] * inverse[columns[at + np.uint64(2)]]
        d *= 1 + values[at + np.uint64(3)] * inverse[columns[at + np.uint64(3)]]
    for last in range(4 * whole, len(values)):
        a *= 1 + values[last] * inverse[columns[last]]
    if a * b * c * d < np.inf:
        return np.log(a * b * c * d)
    total = 0.0  # the product overflows only in the first picks, when little is covered
    for each in range(len(values)):
        total += np.log1p(values[each] * inverse[columns[each]])
    return total


@kernel(inline="always")
def _log(number: float) -> float:
    """A logarithm without branches or calls, so that loops over it vectorise.

    With number = 2ⁿ m and m in [√½, √2), it is n log 2 + 2 atanh((m − 1) / (m + 1)); the series is cut
    where the rest is under 1e-13 of the sum.
    """
    bits = np.float64(number).view(np.int64)
    n = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (n << 52)).view(np.float64)
    s = (m - 1) / (m + 1)
    q = s * s
    tail = 2 / 9 + q * (2 / 11 + q * (2 / 13 + q * (2 / 15)))
    return np.int32(n) * _LOG_2 + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * tail))))  # type: ignore[return-value]


# The sum may be reordered, but always in the same way, so equal rows still tie exactly.
@kernel(fastmath={"reassoc", "contract"}, error_model="numpy")
def weighted_log_gain(
    columns: np.ndarray, values: np.ndarray, weights: np.ndarray, inverse: np.ndarray
) -> float:
    """Σ_c w_c log1p(e[c] / (1 + mass[c]))."""
    total = 0.0
    for at in range(len(values)):
        total += weights[columns[at]] * _log(1 + values[at] * inverse[columns[at]])
    return total


@kernel()
def algebraic_gain(
    utility: int, columns: np.ndarray, values: np.ndarray, weights: np.ndarray, mass: np.ndarray
) -> float:
    """The other utilities, in forms that do not cancel."""
    total = 0.0
    for at in range(len(values)):
        step, before = np.float64(values[at]), 1 + mass[columns[at]]
        if utility == SQRT:  # 2(√(1 + z) − 1)
            step = 2 * step / (np.sqrt(before + step) + np.sqrt(before))
        elif utility == SATURATING:  # z / (1 + z)
            step = step / ((before + step) * before)
        total += weights[columns[at]] * step if len(weights) else step
    return float(total)

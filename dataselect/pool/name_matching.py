"""Which row of a table names which sample, when names come with or without folders and endings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.pool.columns import composed
from dataselect.pool.model import IMAGE_FIELDS

NO_ROW = -1
MAX_DEPTH = 32
ENDING = rf"(?i)\.({'|'.join(IMAGE_FIELDS)})$"


@dataclass(frozen=True)
class Pairing:
    rows: np.ndarray  # for each sample, the first row that names it, or NO_ROW
    ambiguous: np.ndarray  # rows that could mean several samples, or that vie for one


def lookup(values: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value first stands in `among`, or NO_ROW. Null matches nothing."""
    places = pc.index_in(values, among, skip_nulls=True).fill_null(NO_ROW)
    return np.asarray(places).astype(np.int64)


def tidy(names: pa.Array) -> pa.Array:
    """One spelling of separators and accents."""
    slashed = pc.replace_substring(pc.utf8_trim_whitespace(composed(names)), "\\", "/")
    return pc.replace_substring_regex(slashed, r"^(\.?/)+", "")


def _without_ending(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, ENDING, "")


def _as_a_spreadsheet_would(names: pa.Array) -> pa.Array:
    """In one letter case, with one kind of space, and with `000012` as 12."""
    plain = pc.replace_substring(pc.utf8_lower(_without_ending(names)), "\N{NO-BREAK SPACE}", " ")
    return pc.replace_substring_regex(plain, r"(^|/)0+(\d+)$", r"\1\2")


LOOSER: tuple[Callable[[pa.Array], pa.Array], ...] = (
    lambda names: names,
    _without_ending,
    _as_a_spreadsheet_would,
)


def pair_names(samples: pa.Array, rows: pa.Array) -> Pairing:
    """Closer matches are settled first. A shorter path matches the end of a longer one, and nothing else."""
    samples, rows = tidy(samples), tidy(rows)
    found = np.full(len(samples), NO_ROW)
    is_open = lookup(rows, rows) == np.arange(len(rows))  # a repeated name counts once
    is_ambiguous = np.zeros(len(rows), bool)
    for loosen in LOOSER:
        for sample_ids, sample_tails, row_ids, row_tails in _rounds(samples, rows, found, is_open, loosen):
            places = lookup(sample_tails, row_tails)
            firsts = lookup(row_tails, row_tails)
            claims = np.bincount(places[places >= 0], minlength=len(row_ids))
            is_sure = (claims == 1) & (np.bincount(firsts, minlength=len(row_ids)) == 1)
            sure = (places >= 0) & is_sure[places]
            found[sample_ids[sure]] = row_ids[places[sure]]
            is_open[row_ids[claims[firsts] > 0]] = False
            is_ambiguous[row_ids[(claims[firsts] > 0) & ~is_sure]] = True
    return Pairing(found, np.flatnonzero(is_ambiguous))


def _rounds(
    samples: pa.Array,
    rows: pa.Array,
    found: np.ndarray,
    is_open: np.ndarray,
    loosen: Callable[[pa.Array], pa.Array],
) -> Iterator[tuple[np.ndarray, pa.Array, np.ndarray, pa.Array]]:
    """Unsettled samples and rows with the ends of their paths to compare, longest first.

    The caller updates `found` and `is_open` between rounds.
    """
    if not is_open.any() or (found >= 0).all():
        return
    samples, rows = loosen(samples), loosen(rows)
    sample_depths, row_depths = _depths(samples), _depths(rows)
    for depth in range(min(sample_depths.max(), row_depths.max(), MAX_DEPTH), 0, -1):
        for sample_fits, row_fits in ((np.equal, np.equal), (np.equal, np.greater), (np.greater, np.equal)):
            sample_ids = np.flatnonzero((found < 0) & sample_fits(sample_depths, depth))
            row_ids = np.flatnonzero(is_open & row_fits(row_depths, depth))
            if len(sample_ids) and len(row_ids):
                sample_tails = _tails(samples.take(sample_ids), depth, sample_fits is np.greater)
                yield (
                    sample_ids,
                    sample_tails,
                    row_ids,
                    _tails(rows.take(row_ids), depth, row_fits is np.greater),
                )


def _depths(names: pa.Array) -> np.ndarray:
    """0 for a null."""
    return np.asarray(pc.count_substring(names, "/").fill_null(-1)) + 1


def _tails(names: pa.Array, depth: int, are_longer: bool) -> pa.Array:
    pattern = rf"(?s)^.*/((?:[^/]*/){{{depth - 1}}}[^/]*)$"
    return pc.replace_substring_regex(names, pattern, r"\1") if are_longer else names

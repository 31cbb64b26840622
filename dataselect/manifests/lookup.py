"""Finding millions of samples by shard and key, in a hash table that holds only row numbers.

Arrow's `index_in` would copy every name into its table, on one core.
"""

import numpy as np
import pyarrow as pa

from dataselect.jit import kernel
from dataselect.manifests.columns import text_scalar, to_numpy
from dataselect.manifests.rows import places_in
from dataselect.threads import ordered_map, usable_cores

ROWS_PER_CALL = 4096

Keys = tuple[np.ndarray, np.ndarray]  # int64 offsets into UTF-8 bytes


def find_samples(wanted: pa.Table, catalog: pa.Table) -> np.ndarray:
    """Per wanted row, the catalog's row with that shard and key, or −1."""
    known = catalog["shard"].unique()

    def parts(table: pa.Table) -> tuple[np.ndarray, Keys]:
        shards = places_in(table["shard"].cast(known.type), known)
        return np.where(to_numpy(table["key"].is_valid()), shards, -1), _keys(table["key"])

    (own_shards, own), (shards, keys) = ordered_map(parts, (catalog, wanted), usable_cores())
    # Each shard has its own stretch of slots, which fits the cache while it is filled.
    starts = np.concatenate([[0], 3 * np.bincount(own_shards).cumsum()])
    slots = np.full(starts[-1], -1, np.int32)
    _fill(slots, starts, own_shards, own)

    def look_up(first: int) -> np.ndarray:
        return _look_up(slots, starts, own, shards[first : first + ROWS_PER_CALL], keys, first)

    return np.concatenate(list(ordered_map(look_up, range(0, len(shards), ROWS_PER_CALL), usable_cores())))


def _keys(column: pa.ChunkedArray) -> Keys:
    """With a byte to spare, so that even an empty key has a first one to read."""
    spare = pa.repeat(text_scalar("\0"), 1)
    _, offsets, data = pa.concat_arrays([*column.cast(pa.large_string()).chunks, spare]).buffers()
    return np.frombuffer(offsets, np.int64, len(column) + 1), np.frombuffer(data, np.uint8)


@kernel(inline="always")
def _home(starts: np.ndarray, shard: int, keys: Keys, row: int) -> int:
    """A key's first slot, by FNV-1a and one more round that spreads its last byte."""
    prime, mixed = np.uint64(0x100000001B3), np.uint64(0xCBF29CE484222325)
    for at in range(keys[0][row], keys[0][row + 1]):
        mixed = (mixed ^ np.uint64(keys[1][at])) * prime
    share = np.int64((mixed * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(34))
    return starts[shard] + (share * (starts[shard + 1] - starts[shard]) >> 30)


@kernel(inline="always")
def _next(starts: np.ndarray, shard: int, slot: int) -> int:
    return slot + 1 if slot + 1 < starts[shard + 1] else starts[shard]


@kernel()
def _fill(slots: np.ndarray, starts: np.ndarray, shards: np.ndarray, keys: Keys) -> None:
    for row, shard in enumerate(shards):
        slot = _home(starts, shard, keys, row)
        while slots[slot] >= 0:
            slot = _next(starts, shard, slot)
        slots[slot] = row


@kernel(inline="always")
def _same(left: Keys, one: int, first_byte: int, right: Keys, other: int) -> bool:
    start, other_start = left[0][one], right[0][other]
    length = left[0][one + 1] - start
    if length != right[0][other + 1] - other_start:
        return False
    same = length == 0 or first_byte == right[1][other_start]
    for at in range(1, length):
        same &= left[1][start + at] == right[1][other_start + at]
    return same


@kernel()
def _look_up(
    slots: np.ndarray, starts: np.ndarray, own: Keys, shards: np.ndarray, keys: Keys, first: int
) -> np.ndarray:
    """Each pass probes one slot for every waiting row, in loops so short that cache misses overlap."""
    found, waiting = np.full(len(shards), -1), np.flatnonzero(shards >= 0)
    places = np.empty_like(waiting)
    for at, row in enumerate(waiting):
        places[at] = _home(starts, shards[row], keys, first + row)
    while len(waiting):
        held, still = slots[places], 0
        openings = own[1][own[0][held]]
        for at, row in enumerate(waiting):
            if held[at] < 0:
                continue
            if _same(own, held[at], openings[at], keys, first + row):
                found[row] = held[at]
            else:
                waiting[still], places[still] = row, _next(starts, shards[row], places[at])
                still += 1
        waiting, places = waiting[:still], places[:still]
    return found

"""DataComp's subset files: a sorted NumPy array with each 128-bit uid as two unsigned integers."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError

UID = np.dtype("u8,u8")
HALF = np.dtype(">u8")  # in the order of the hexadecimal digits


def write_uids(table: pa.Table, file: BinaryIO) -> None:
    _check_uids(table)
    digits = (batch["uid"].to_pylist() for batch in table.select(["uid"]).to_batches(65_536))
    halves = np.frombuffer(b"".join(bytes.fromhex("".join(part)) for part in digits), HALF).reshape(-1, 2)
    ordered = halves[np.lexsort((halves[:, 1], halves[:, 0]))]
    np.save(file, ordered.astype(np.uint64).view(UID).ravel())


def read_uids(path: Path) -> pa.Table:
    """Raises ValueError for any other file."""
    pairs = np.lib.format.open_memmap(path, mode="r")
    if pairs.dtype != UID or pairs.ndim != 1:
        raise ValueError(f"it holds {pairs.dtype}, not DataComp's list of u8,u8")
    return pa.Table.from_arrays([as_hexadecimal(pairs.view(np.uint64).astype(HALF).tobytes())], ["uid"])


def as_hexadecimal(packed: bytes) -> pa.Array:
    """Every 16 bytes as one uid."""
    offsets = np.arange(len(packed) // 16 + 1, dtype=np.int64) * 32
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(packed.hex().encode())]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def _check_uids(table: pa.Table) -> None:
    way_out = "join them with --metadata, or write a .parquet manifest"
    if "uid" not in table.column_names or table["uid"].null_count:
        raise DataselectError(f"A .npy manifest lists uids, and not every kept sample has one: {way_out}.")
    uids = table["uid"].cast(pa.large_string())
    odd = uids.filter(pc.invert(pc.match_substring_regex(uids, "^[0-9a-fA-F]{32}$")))
    if len(odd):
        raise DataselectError(
            f"A .npy manifest needs uids of 32 hexadecimal digits, not {odd[0].as_py()!r}: {way_out}."
        )

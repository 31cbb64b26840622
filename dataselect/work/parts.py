"""Per-shard results that hold a row per sample and grow by parts.

A run computes only the samples that it wants and no earlier run has, so `--within` and a kill
both leave work that the next run builds on. A row has the sample's `key`, and either a `reject`
reason or the stage's columns.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.work.directory import DONE
from dataselect.work.files import atomic, read_json
from dataselect.work.results import digest
from dataselect.work.scratch import checkpoint_seconds

PART_BYTES = 32 << 20

Row = Mapping[str, Any]
"""`key`, and either `reject` or a value per column: bytes, or a one-dimensional array."""


def part_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.parquet"))


def stored_keys(folder: Path) -> dict[str, str | None]:
    """Each stored key, with the reason if the sample was rejected."""
    found: dict[str, str | None] = {}
    for path in part_files(folder):
        part = pq.ParquetFile(path).read(["key", "reject"])
        found.update(zip(part["key"].to_pylist(), part["reject"].to_pylist(), strict=True))
    return found


def stored_rejects(folder: Path) -> dict[str, str]:
    """The samples that could not be used, with the reasons."""
    if (folder / DONE).exists():
        return read_json(folder / DONE)["summary"]["rejects"]
    return {key: reason for key, reason in stored_keys(folder).items() if reason}


def read_parts(
    folder: Path, keys: Sequence[str], columns: Sequence[str]
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Part by part, the usable rows among `keys`, with their positions in `keys`. No key comes twice."""
    waiting = {key: position for position, key in enumerate(keys)}
    for path in part_files(folder):
        file = pq.ParquetFile(path)
        part = file.read(["key", "reject"])
        pairs = zip(part["key"].to_pylist(), part["reject"].to_pylist(), strict=True)
        positions = np.array([-1 if reject else waiting.pop(key, -1) for key, reject in pairs], np.int64)
        if (wanted := positions >= 0).any():
            table = file.read(columns)
            yield positions[wanted], table if wanted.all() else table.filter(wanted)


def read_rows(folder: Path, keys: Sequence[str], columns: Sequence[str]) -> Iterator[Row]:
    """The usable rows among `keys`, as a `PartWriter` took them."""
    for positions, table in read_parts(folder, keys, columns):
        values = {name: block(table[name]) for name in columns}
        for row, position in enumerate(positions):
            yield {"key": keys[position], **{name: values[name][row] for name in columns}}


def block(column: pa.ChunkedArray) -> np.ndarray:
    """A column whose rows have one length, as a matrix. Bytes come as uint8."""
    if pa.types.is_large_binary(column.type):
        return np.stack([np.frombuffer(value.as_buffer(), np.uint8) for value in column])
    return flat(column)[1].reshape(len(column), -1)


def flat(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """A list column as the length of each row and all their values."""
    lists = column.combine_chunks()
    return np.diff(lists.offsets.to_numpy()), lists.flatten().to_numpy()


def list_column(lengths: Sequence[int] | np.ndarray, values: np.ndarray) -> pa.Array:
    """The inverse of `flat`."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    return pa.LargeListArray.from_arrays(offsets, pa.array(values))


class PartWriter:
    """Collects one shard's rows, and writes a part whenever they are many or old, if it `may_keep` them."""

    def __init__(self, folder: Path, may_keep: Callable[[], bool]) -> None:
        self._folder, self._may_keep = folder, may_keep
        self._interval = checkpoint_seconds()
        self._start_part()

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._size += sum(getattr(value, "nbytes", None) or len(value) for value in row.values())
        if self._size >= PART_BYTES or time.monotonic() - self._started >= self._interval:
            self.flush()

    def flush(self) -> None:
        if self._rows and self._may_keep():
            self._write()
        self._start_part()

    def _write(self) -> None:
        keys = [row["key"] for row in self._rows]
        columns = {
            "key": pa.array(keys),
            "reject": pa.array([row.get("reject") for row in self._rows], pa.string()),
        }
        usable = next((row for row in self._rows if "reject" not in row), {})
        columns |= {name: self._column(name, value) for name, value in usable.items() if name != "key"}
        with atomic(self._folder / f"part-{digest(keys)}.parquet") as path:
            # Activations do not compress, and statistics would copy whole token rows into the footer.
            pq.write_table(
                pa.table(columns), path, compression="none", use_dictionary=False, write_statistics=False
            )

    def _column(self, name: str, example: bytes | np.ndarray) -> pa.Array:
        values = [row.get(name, example[:0]) for row in self._rows]
        if isinstance(example, bytes):
            return pa.array(values, pa.large_binary())
        return list_column([len(value) for value in values], np.concatenate(values))

    def _start_part(self) -> None:
        self._rows: list[Row] = []
        self._size = 0
        self._started = time.monotonic()

"""A manifest's samples, read from the pool's own shards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataselect.errors import UsageError
from dataselect.manifests.columns import distinct_texts, from_numpy, widened
from dataselect.manifests.matching import replaced
from dataselect.manifests.model import Manifest, ShardMark
from dataselect.manifests.rows import stable_order
from dataselect.pool import reading
from dataselect.pool.index import index_shard
from dataselect.pool.model import Shard
from dataselect.pool.sources import locate
from dataselect.pool.urls import printable

Members = dict[str, bytes]  # a sample as WebDataset fields


@dataclass(frozen=True)
class Picks:
    """The rows of a manifest that lie in one unit of the pool."""

    shard: Shard
    table: pa.Table  # `row` in the manifest, `key`, and where known `label` and `caption`
    mark: ShardMark | None

    def read(self, classes: Mapping[str, int]) -> Iterator[tuple[int, str, Members]]:
        """Each sample's row, key and members, in the shard's order. A key that is not there is left out."""
        self._refuse_replaced()
        rows = {row["key"]: row for row in self.table.to_pylist()}
        for sample in reading.read(self.shard, rows):
            row = rows[sample.key]
            yield row["row"], sample.key, _annotated(reading.tar_members(sample), row, classes)

    def _refuse_replaced(self) -> None:
        """A copy has another stamp too, so only the images themselves can tell."""
        if self.mark is None or self.mark.folder or self.mark.stamp == self.shard.stamp:
            return
        if index_shard(self.shard).digest != self.mark.digest:
            raise replaced([self.shard.name])


def locate_shards(manifest: Manifest) -> list[Shard]:
    if not manifest.has_keys:
        raise UsageError(
            "This manifest lists uids, not shards: "
            "look them up once with `dataselect filter SOURCE --within MANIFEST -o keep.parquet`."
        )
    if manifest.root is None:
        raise UsageError("Only a .parquet manifest knows where its pool is: give that folder as `root`.")
    return locate(manifest.root, sorted(manifest.table["shard"].drop_null().unique().to_pylist()))


def find_picks(table: pa.Table, shards: Sequence[Shard], marks: Mapping[str, ShardMark]) -> list[Picks]:
    """Split a manifest's table over the units of a pool, in their order."""
    numbers = _unit_numbers(table, shards)
    wanted = table.select([name for name in ("key", "label", "caption") if name in table.column_names])
    wanted = widened(wanted).append_column("row", from_numpy(np.arange(len(table)))).combine_chunks()
    order = stable_order(numbers)
    bounds = np.searchsorted(numbers[order], np.arange(len(shards) + 1))
    return [
        Picks(shard, wanted.take(from_numpy(order[start:end])), marks.get(shard.unit))
        for shard, start, end in zip(shards, bounds, bounds[1:], strict=False)
        if start < end
    ]


def _unit_numbers(table: pa.Table, shards: Sequence[Shard]) -> np.ndarray:
    """Per row, its place in `shards`, or −1."""
    names, places = distinct_texts(table["shard"])
    whole: dict[str | None, int] = {
        shard.name: number for number, shard in enumerate(shards) if not shard.part
    }
    numbers = np.array([whole.get(name, -1) for name in names])[places]
    in_parts = {
        (shard.name, printable(file)): number
        for number, shard in enumerate(shards)
        if shard.part
        for file in shard.files
    }
    if in_parts and len(rest := np.flatnonzero(numbers < 0)):
        columns = (table[name].take(from_numpy(rest)).to_pylist() for name in ("shard", "key"))
        numbers[rest] = [in_parts.get(sample, -1) for sample in zip(*columns, strict=True)]
    return numbers


def _annotated(members: Members, row: Mapping[str, Any], classes: Mapping[str, int]) -> Members:
    """Make `txt` and `cls` say what the selection went by, which may have come from a column or a table."""
    caption, label = row.get("caption"), row.get("label")
    if caption is not None and not _says(members.get("txt"), caption.strip()):
        _set_aside(members, "txt")
        members["txt"] = caption.encode()
    if "label" in row and not _says(members.get("cls"), label):
        _set_aside(members, "cls")
        if isinstance(number := classes.get(label, label), int):  # type: ignore[arg-type]
            members["cls"] = b"%d" % number
        elif label is not None:
            members.setdefault("label.txt", str(label).encode())
    return members


def _says(member: bytes | None, value: str | int | None) -> bool:
    text = (member or b"").decode("utf-8-sig", errors="replace").strip()
    if value is None:
        return text in ("", "-1")
    return text == (str(value).zfill(len(text)) if isinstance(value, int) else value)


def _set_aside(members: Members, field: str) -> None:
    """No payload is lost. In an export of an export, the first original is the one that stays."""
    if field in members:
        members.setdefault(f"original.{field}", members.pop(field))

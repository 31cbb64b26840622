"""The samples that a page shows. All are named first, so that each shard is read once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from dataselect.errors import BadSample
from dataselect.manifests.columns import from_numpy
from dataselect.pool.images import decode
from dataselect.reporting.content import Card
from dataselect.reporting.pictures import SIDE, embedded, with_heat
from dataselect.stages.catalog import Entry, Selection
from dataselect.stages.run import Run
from dataselect.stages.store import read_images
from dataselect.threads import ordered_map

TEXTS = ("shard", "key", "label", "label_name", "caption")


def label_of(row: Mapping[str, Any]) -> str | None:
    """A catalog row's class, by name where it has one."""
    label = row.get("label_name") or row.get("label")
    return f"class {label}" if isinstance(label, int) else label


class Gallery:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._cards: dict[int, list[Card]] = defaultdict(list)  # by catalog row

    def card(self, row: int, note: str = "", **details: Any) -> Card:
        """A card that stays blank until `develop`. `details` are further fields of it."""
        self._cards[int(row)].append(card := Card(note, **details))
        return card

    def develop(self) -> None:
        shown = Selection(self._run.catalog, np.array(sorted(self._cards), np.int64))
        for row, texts in self._texts(shown.rows):
            for card in self._cards[row]:
                card.shard, card.key, card.caption = texts["shard"], texts["key"], texts.get("caption")
                card.label = label_of(texts)
        shards = [(entry, rows) for entry, rows in shown.by_shard() if entry.images]
        for _ in ordered_map(lambda shard: self._add_pictures(*shard), shards, self._run.workers):
            pass

    def _texts(self, rows: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        """From the row groups that hold them only, since a large pool's captions fill gigabytes."""
        file, end = pq.ParquetFile(self._run.catalog.path), 0
        columns = [name for name in TEXTS if name in self._run.catalog.columns]
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if len(here := rows[(start <= rows) & (rows < end)]):
                table = file.read_row_group(group, columns).take(from_numpy(here - start))
                yield from zip(here.tolist(), table.to_pylist(), strict=True)

    def _add_pictures(self, entry: Entry, rows: np.ndarray) -> None:
        by_key = {cards[0].key: cards for cards in (self._cards[entry.start + row] for row in rows.tolist())}
        for sample in read_images(entry, by_key):
            try:
                pixels = decode(sample["image"] or b"", SIDE)
            except BadSample:
                continue
            picture = embedded(pixels)
            for card in by_key[sample["key"]]:
                card.picture = picture
                card.heat_picture = None if card.heat is None else embedded(with_heat(pixels, card.heat))

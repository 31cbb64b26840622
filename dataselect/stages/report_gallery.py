"""The samples that a page shows. All are named first, so that each shard is read once."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataselect.errors import BadSample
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
        for row, texts in zip(
            shown.rows.tolist(), shown.catalog.take(TEXTS, shown.rows).to_pylist(), strict=True
        ):
            for card in self._cards[row]:
                card.shard, card.key, card.caption = texts["shard"], texts["key"], texts.get("caption")
                card.label = label_of(texts)
        shards = [(entry, rows) for entry, rows in shown.by_shard() if entry.images]
        for _ in ordered_map(lambda shard: self._add_pictures(*shard), shards, self._run.workers):
            pass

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

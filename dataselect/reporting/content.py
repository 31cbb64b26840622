"""What a page shows. A part that is None or empty is left out, and `Content.absent` says why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataselect.evaluation.table import Table
from dataselect.reporting.downstream import Fidelity, KindAccuracy
from dataselect.reporting.support import Support


@dataclass(eq=False)
class Card:
    """One sample. It is named first, and gets its texts and pictures when all shards are read at once."""

    note: str = ""
    tag: str = ""  # kept, dropped, right or wrong
    heat: np.ndarray | None = None  # a grid from 0 to 1
    shard: str = ""
    key: str = ""
    label: str | None = None
    caption: str | None = None
    picture: str | None = None  # data URLs
    heat_picture: str | None = None


@dataclass(frozen=True)
class Concept:
    latent: int
    cards: Sequence[Card]


@dataclass(frozen=True)
class Retention:
    """Per class, the lowest share first."""

    names: Sequence[str]
    kept: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], classes: np.ndarray, kept: np.ndarray) -> "Retention":
        """`classes` index `names`, and `kept` masks them."""
        total = np.bincount(classes, minlength=len(names))
        count = np.bincount(classes[kept], minlength=len(names))
        order = np.lexsort((-total, count / total))
        return cls([names[index] for index in order], count[order], total[order])

    @property
    def shares(self) -> np.ndarray:
        return self.kept / self.total


@dataclass(frozen=True)
class Gains:
    values: np.ndarray  # of each pick in turn, NaN where it has none; past the cut too, where that is known
    cut: int


@dataclass(frozen=True)
class Duplicates:
    groups: int
    copies: int  # samples beyond the first of each group
    kept_copies: int  # kept samples beyond the first kept one of each group
    largest: Sequence[tuple[int, Sequence[Card]]]  # a group's size, and its first members


@dataclass(frozen=True)
class Rejects:
    reasons: Sequence[tuple[str, int, str]]  # the commonest, each with its count and one sample's name
    count: int
    bad_shards: Sequence[str]


@dataclass
class Evidence:
    """From the subset's last evaluation."""

    tables: Sequence[Table]
    summary: Mapping[str, Any]
    sampled: int = 0  # test images whose concepts are known
    by_kind: Sequence[KindAccuracy] = ()
    cams: list[Card] = field(default_factory=list)  # per image: itself, and the two networks' maps

    def mean(self, kind: str, metric: str) -> float:
        return float(np.mean(self.summary[kind]["metrics"][metric]))


@dataclass
class Content:
    name: str
    pool: str
    kept: int
    candidates: int
    recipe: Mapping[str, Any]
    has_images: bool
    remarks: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # by a part's title, why it is left out
    support: Support | None = None
    concepts: dict[str, list[Concept]] = field(default_factory=dict)  # `enhanced` and `reduced`
    sae: Mapping[str, Any] = field(default_factory=dict)
    picks: dict[str, Sequence[Card]] = field(default_factory=dict)  # `first`, `last`, `end` or `some`
    lowest: Sequence[Card] = ()
    lowest_of_pool: bool = False  # or only of the manifest
    duplicates: Duplicates | None = None
    retention: Retention | None = None
    gains: Gains | None = None
    rejects: Rejects | None = None
    evidence: Evidence | None = None
    fidelity: Fidelity | None = None

"""What decides a ranking. Light: the command line imports it."""

import math
from dataclasses import dataclass
from typing import Any

from dataselect.errors import UsageError
from dataselect.graph.settings import PAPER_GRAPH

__all__ = ["METHODS", "PAPER_GRAPH", "PAPER_RANK", "UTILITIES", "RankSettings"]

METHODS = ("coverage", "random", "k-center", "facility", "rarity")
UTILITIES = ("log", "sqrt", "saturating", "linear")

PAPER_RANK: dict[str, Any] = {
    "typical": 0.0,
    "equal_mass": 0.0,
    "weigh_concepts": False,
    "discount_copies": False,
    "doubt_labels": False,
    "regions": False,
}
"""The fields that `--preset paper` changes."""

_BASELINE_NEEDS = {
    "random": set(),
    "k-center": {"embeddings"},
    "facility": {"embeddings", "graph"},
    "rarity": {"concepts"},
}


@dataclass(frozen=True)
class RankSettings:
    method: str = "coverage"
    typical: float | None = None  # the share of typical picks; None lets the labels and the budget set it
    beta: float = 0.05  # the strength of local support
    support_neighbors: int = 3
    utility: str = "log"
    equal_mass: float = 0.5  # x is scaled by (the pool's mean sum / its own sum) to this power
    weigh_concepts: bool = True  # favour concepts that the pool has and the class lacks
    discount_copies: bool = True  # a burst of near-copies counts as one sample
    doubt_labels: bool = True  # pass over samples that lie wholly among other classes
    regions: bool = True  # without classes, clusters of the embeddings stand in for them
    normalize_similarities: bool = True  # a_ti = s_ti / Σ_j s_tj, or else s_ti
    per_class: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(f"--method {self.method} is unknown; use one of {', '.join(METHODS)}.")
        if self.utility not in UTILITIES:
            raise UsageError(f"--utility {self.utility} is unknown; use one of {', '.join(UTILITIES)}.")
        if self.typical is not None and not 0 <= self.typical <= 1:
            raise UsageError(f"--typical is a share between 0 and 1, not {self.typical}.")
        if not (math.isfinite(self.beta) and 0 <= self.beta <= 1000):
            raise UsageError(f"--beta must be between 0 and 1000, not {self.beta}.")
        if self.support_neighbors < 1:
            raise UsageError(f"--support-neighbors must be 1 or more, not {self.support_neighbors}.")
        if not 0 <= self.equal_mass <= 1:
            raise UsageError(f"--equal-mass is a power between 0 and 1, not {self.equal_mass}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")

    @property
    def checks_labels(self) -> bool:
        return self.per_class and (self.doubt_labels or self.typical is None)

    @property
    def needs(self) -> set[str]:
        """Which of `concepts`, `graph` and `embeddings` the ranking reads."""
        if self.method != "coverage":
            return set(_BASELINE_NEEDS[self.method])
        uses_graph = self.beta or self.typical != 0 or self.discount_copies or self.regions
        uses = {"concepts": True, "graph": uses_graph, "embeddings": self.checks_labels or self.regions}
        return {name for name, used in uses.items() if used}

"""What decides a ranking. Light: the command line imports it."""

import math
from dataclasses import dataclass
from typing import Any

from dataselect.errors import UsageError
from dataselect.graph.settings import PAPER_GRAPH

__all__ = ["METHODS", "PAPER_GRAPH", "PAPER_RANK", "UTILITIES", "RankSettings"]

METHODS = ("coverage", "random", "k-center", "facility", "rarity")
UTILITIES = ("log", "sqrt", "saturating", "linear")

PAPER_RANK: dict[str, Any] = {"typical": 0.0, "equal_mass": False}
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
    typical: float = 0.5  # the share of picks that go to facility location
    beta: float = 0.05  # the strength of local support
    support_neighbors: int = 3
    utility: str = "log"
    equal_mass: bool = True  # scale every sample's concepts to the pool's mean sum
    normalize_similarities: bool = True  # a_ti = s_ti / Σ_j s_tj, or else s_ti
    per_class: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(f"--method {self.method} is unknown; use one of {', '.join(METHODS)}.")
        if self.utility not in UTILITIES:
            raise UsageError(f"--utility {self.utility} is unknown; use one of {', '.join(UTILITIES)}.")
        if not 0 <= self.typical <= 1:
            raise UsageError(f"--typical is a share between 0 and 1, not {self.typical}.")
        if not (math.isfinite(self.beta) and 0 <= self.beta <= 1000):
            raise UsageError(f"--beta must be between 0 and 1000, not {self.beta}.")
        if self.support_neighbors < 1:
            raise UsageError(f"--support-neighbors must be 1 or more, not {self.support_neighbors}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")

    @property
    def needs(self) -> set[str]:
        """Which of `concepts`, `graph` and `embeddings` the ranking reads."""
        if self.method != "coverage":
            return set(_BASELINE_NEEDS[self.method])
        return {"concepts", "graph"} if self.beta or self.typical else {"concepts"}

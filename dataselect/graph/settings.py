"""What decides a neighbour graph. Light: the command line imports it."""

from dataclasses import dataclass
from typing import Any

from dataselect.errors import UsageError

SPACES = ("dense", "concepts")
MAX_NEIGHBORS = 256

PAPER_GRAPH: dict[str, Any] = {"space": "concepts", "neighbors": 3}
"""The fields that `--preset paper` changes."""


@dataclass(frozen=True)
class GraphSettings:
    neighbors: int = 10
    space: str = "dense"
    exact: bool = False
    per_class: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.neighbors <= MAX_NEIGHBORS:
            raise UsageError(f"--neighbors must be between 1 and {MAX_NEIGHBORS}, not {self.neighbors}.")
        if self.space not in SPACES:
            raise UsageError(f"--space {self.space} is unknown; use {' or '.join(SPACES)}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")

"""What a command has to make, and in which order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataselect.work.results import Result


@dataclass(frozen=True, eq=False)
class Step:
    """One stage of a command. Describing a step is cheap and imports no torch; only `make` works."""

    result: Result
    make: Callable[[], object]
    done: Callable[[], bool]
    needs: Sequence["Step"] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # remembered for later commands
    disk: Callable[[], int] = int  # an estimate of the bytes that `make` adds
    guessed: bool = False  # that estimate is too rough to refuse by, so `make` checks the disk itself
    shards: Callable[[], Sequence[Result]] | None = None  # its per-shard results, if it works shard by shard
    divisible: bool = False  # `make` does the shards of `--part` alone
    lasting: bool = False  # stays valid when the pool changes

    @property
    def stage(self) -> str:
        return self.result.stage


def missing(steps: Iterable[Step], everything: bool = False) -> list[Step]:
    """The steps that are not done and those that they lack, in dependency order and each once."""
    found: dict[str, Step] = {}
    for step in steps:
        if step.result.name not in found and (everything or not step.done()):
            for needed in (*missing(step.needs, everything), step):
                found.setdefault(needed.result.name, needed)
    return list(found.values())


def size_in_words(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"

"""What a command has to make, and in which order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataselect.work.results import Result

LARGEST_IN_MEMORY = 64 << 20  # bytes; a larger array is mapped from a temporary file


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
    size: Callable[[], int] = int  # an estimate of the bytes of its rows, made or not, that others copy
    copies: float = 0  # its temporary files, as a multiple of the `size` of what it needs

    @property
    def stage(self) -> str:
        return self.result.stage

    def temporary_disk(self) -> int:
        """Guesses are left out. Small copies stay in memory."""
        sizes = (needed.size() for needed in self.needs if self.copies and not needed.guessed)
        size = int(self.copies * sum(sizes))
        return size if size > LARGEST_IN_MEMORY else 0


def peak_disk(lines: Iterable[Mapping[str, Any]]) -> int:
    """The most that a plan holds at once: each step's temporary files are gone before the next begins."""
    kept = peak = 0
    for line in lines:
        kept += line["bytes"]
        peak = max(peak, kept + line["temporary_bytes"])
    return peak


def disk_in_words(lines: Sequence[Mapping[str, Any]], place: str) -> str:
    kept, peak = size_in_words(sum(line["bytes"] for line in lines)), size_in_words(peak_disk(lines))
    return f"about {kept} {place}" + (f", and {peak} at the peak" if peak != kept else "")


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

"""The rules of `filter`. Each takes the samples that the ones before it left, and drops some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import DataselectError, counted
from dataselect.manifests.budget import Budget
from dataselect.manifests.columns import from_numpy
from dataselect.manifests.rows import Piece, pieces
from dataselect.manifests.where import Where
from dataselect.stages import mimic
from dataselect.stages.catalog import Selection
from dataselect.stages.run import Run
from dataselect.work.plan import Step

MIMIC_SCORES = ("mimic_score", "keep_probability")
CLIP_SCORE = "clip_score"


@dataclass
class Sieve:
    """The candidates on their way through the rules."""

    run: Run
    candidates: Selection
    order: np.ndarray  # positions among the candidates of those that are left, best first
    ordered_by: str | None = None  # None while they are in the pool's order, which is no ranking
    scores: dict[str, pa.Array] = field(default_factory=dict)  # a value per candidate
    verdict: mimic.Verdict | None = None
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    summary: dict[str, Any] = field(default_factory=dict)

    def drop(self, unwanted: np.ndarray, reason: str) -> None:
        """`unwanted` masks the candidates. A sample counts under the first reason that drops it."""
        before = len(self.order)
        if unwanted.any():
            self.order = self.order.compress((~unwanted)[self.order])
        self.count(before - len(self.order), reason)
        if not len(self.order):
            raise DataselectError(f"No sample is left ({self.drops_in_words()}): loosen the rules.")

    def count(self, samples: int, reason: str) -> None:
        if samples:
            self.dropped[reason] = self.dropped.get(reason, 0) + samples

    def drops_in_words(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())


class Rule(Protocol):
    @property
    def steps(self) -> Sequence[Step]:
        """What must be made before the rule is applied."""

    def apply(self, sieve: Sieve) -> None: ...


@dataclass(frozen=True)
class MimicScores:
    """Gives each candidate its `mimic_score` and `keep_probability`, and drops none."""

    steps: Sequence[Step]
    votes: Sequence[str]

    def apply(self, sieve: Sieve) -> None:
        sieve.verdict = verdict = mimic.judge(sieve.run, sieve.candidates, self.votes)
        sieve.scores |= {name: from_numpy(getattr(verdict, name)) for name in MIMIC_SCORES}
        sieve.summary |= verdict.summary


@dataclass(frozen=True)
class ClipScores:
    steps: Sequence[Step]

    def apply(self, sieve: Sieve) -> None:
        sieve.scores[CLIP_SCORE] = from_numpy(mimic.clip_scores(sieve.run, sieve.candidates))


@dataclass(frozen=True)
class Mimic:
    """`--mimic`: rank by the scores, and drop what the votes reject unless a budget draws the line."""

    by_votes: bool
    steps: Sequence[Step] = ()

    def apply(self, sieve: Sieve) -> None:
        verdict, left = sieve.verdict, sieve.order
        assert verdict is not None
        sieve.order = left[np.lexsort((-verdict.mimic_score[left], -verdict.keep_probability[left]))]
        sieve.ordered_by = "keep_probability"
        sieve.run.progress.say(_verdict_in_words(verdict.summary))
        sieve.drop(np.isnan(verdict.keep_probability), "that --mimic could not score")
        if self.by_votes:
            sieve.drop(~verdict.keep, "by --mimic")


def _verdict_in_words(summary: Mapping[str, Any]) -> str:
    lowest = list(summary["retention_per_class"].items())[:3]
    classes = ", ".join(f"{name} {share:.0%}" for name, share in lowest if share < 1)
    noise = f"An estimated {summary['estimated_noise']:.1%} of the samples are wrong"
    return f"{noise}; the votes keep {summary['retention']:.1%}{classes and f' (least of: {classes})'}."


@dataclass(frozen=True)
class Condition:
    """`--where`, over the scores and the catalog's columns. Windows and subqueries see every candidate."""

    where: Where
    steps: Sequence[Step] = ()

    def check(self, sieve: Sieve) -> None:
        """A misspelt column must not cost a pass of the model first."""
        if (path := sieve.run.catalog.path) is not None:  # None in a dry run over shards never seen
            to_come = dict.fromkeys((*MIMIC_SCORES, CLIP_SCORE), pa.float32())
            own = {column.name: column.type for column in pq.ParquetFile(path).schema_arrow}
            carried = {name: values.type for name, values in sieve.scores.items()}
            self.where.check(pa.schema(_merged(to_come, own, carried)))

    def apply(self, sieve: Sieve) -> None:
        catalog = sieve.run.catalog
        names = self.where.columns(catalog.columns) or ["has_image"]

        def read(piece: Piece) -> pa.Table:
            table = piece.read(names)
            scores = {name: values[piece.span] for name, values in sieve.scores.items()}
            columns = _merged(dict(zip(table.column_names, table.columns, strict=True)), scores)
            return pa.Table.from_arrays(list(columns.values()), list(columns))

        assert catalog.path is not None
        outcome = self.where.evaluate_pieces(read, pieces(catalog.path, sieve.candidates.rows))
        sieve.drop(outcome.unknown, "with NULL in --where")
        sieve.drop(~outcome.passed, "by --where")


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. SQL does not tell `Rank` from `rank`."""
    return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())


@dataclass(frozen=True)
class Cut:
    """`--ratio` and `--count`: the best of what is left."""

    budget: Budget
    steps: Sequence[Step] = ()

    def apply(self, sieve: Sieve) -> None:
        wanted, left, say = self.budget.of(len(sieve.candidates)), len(sieve.order), sieve.run.progress.say
        if left < (asked := self.budget.count or wanted):
            say(f"Only {counted(left, 'sample')} left, of the {asked:,} asked for.")
        if left <= wanted:
            return
        if sieve.ordered_by is None:
            sieve.order = np.random.default_rng(sieve.run.seed).permutation(sieve.order)
        say(
            f"Taking the first {wanted:,} by {sieve.ordered_by or 'chance, since no rule ranks the samples'}."
        )
        sieve.count(left - wanted, f"by {'--count' if self.budget.count else '--ratio'}")
        sieve.order = sieve.order[:wanted]

"""The rules of `filter` that drop near-copies: `--unlike` and `--dedup`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.duplicates.keepers import backing, keepers
from dataselect.errors import DataselectError, counted
from dataselect.manifests.columns import from_numpy, to_numpy
from dataselect.stages import duplicates
from dataselect.stages.beside import open_beside, results_of
from dataselect.stages.catalog import Selection
from dataselect.stages.features import Features
from dataselect.stages.filter_rules import MIMIC_SCORES, Rule, Sieve
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch


def copy_rules(sieve: Sieve, dedup: bool, unlike: Sequence[str]) -> list[Rule]:
    if not (dedup or unlike):
        return []
    run = sieve.run
    if not any(entry.images for entry in run.catalog.entries):
        option = "--dedup" if dedup else "--unlike"
        raise DataselectError(f"{option} compares images, and this pool has none; drop {option}.")
    rules: list[Rule] = [Decodable(duplicates.thumbnails(run, sieve.candidates))]
    if unlike:
        test = open_beside(run, unlike, "--unlike")
        rules.append(Unlike(duplicates.thumbnails(test, test.catalog.with_images())))
    return [*rules, Dedup()] if dedup else rules


@dataclass(frozen=True)
class Decodable:
    """Makes the thumbnails, and drops the samples that have none."""

    thumbnails: Features

    @property
    def steps(self) -> Sequence[Step]:
        return [self.thumbnails.step]

    def apply(self, sieve: Sieve) -> None:
        sieve.drop(~self.thumbnails.store.usable, "that cannot be decoded")


@dataclass(frozen=True)
class Unlike:
    test: Features
    steps: Sequence[Step] = ()

    def apply(self, sieve: Sieve) -> None:
        if not self.test.step.done():
            self.test.step.make()
        if broken := int((~self.test.store.usable).sum()):
            sieve.run.progress.say(
                f"Not compared: {counted(broken, 'image')} of --unlike that cannot be decoded."
            )
        left = np.sort(sieve.order)
        path = duplicates.find_matches(
            sieve.run, sieve.candidates.only(left), self.test, results_of(self.test)
        )
        sieve.summary["unlike"] = str(path)
        _drop(sieve, left[to_numpy(pq.ParquetFile(path).read(["position"])["position"])], "by --unlike")


@dataclass(frozen=True)
class Dedup:
    steps: Sequence[Step] = ()

    def apply(self, sieve: Sieve) -> None:
        left = np.sort(sieve.order)
        copies = duplicates.find_copies(sieve.run, sieve.candidates.only(left))
        positions, groups = left[copies["position"]], copies["centre"]
        merits = [*_merits(sieve, positions, groups), -copies["quality"]]
        kept = keepers(groups, merits) == np.arange(len(groups))
        path = _store_groups(sieve.candidates.only(positions), copies, kept, sieve)
        sieve.summary |= {"duplicates": path, "duplicate_groups": int(kept.sum())}
        _drop(sieve, positions[~kept], "by --dedup")


def _drop(sieve: Sieve, positions: np.ndarray, reason: str) -> None:
    unwanted = np.zeros(len(sieve.candidates), bool)
    unwanted[positions] = True
    sieve.drop(unwanted, reason)


def _merits(sieve: Sieve, positions: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """What counts before quality: the place in a ranking, or else whose label or caption to believe."""

    def values(name: str) -> np.ndarray:
        return (
            sieve.scores[name].take(from_numpy(positions)).to_numpy(zero_copy_only=False).astype(np.float64)
        )

    if not len(positions):
        return []
    if "rank" in sieve.scores and sieve.verdict is None:
        return [-values("rank")]
    table = sieve.candidates.only(positions).table(["label", "caption"])
    if not table.num_columns:
        return []
    targets = to_numpy(table.column(0).combine_chunks().dictionary_encode().indices.fill_null(-1))
    trusts = [values(name) for name in reversed(MIMIC_SCORES) if name in sieve.scores]
    return [backing(groups, targets.astype(np.int64), trust) for trust in (*trusts, None)]


def _store_groups(
    samples: Selection, copies: Mapping[str, np.ndarray], kept: np.ndarray, sieve: Sieve
) -> str:
    """For the user and for `report`."""

    def make(scratch: Scratch) -> dict[str, Any]:
        _, groups, sizes = np.unique(copies["centre"], return_inverse=True, return_counts=True)
        numbers = np.argsort(np.argsort(-sizes, kind="stable"))[groups]
        table = samples.table(["shard", "key"]).add_column(0, "group", pa.array(numbers))
        table = table.append_column("kept", pa.array(kept))
        table = table.append_column("similarity", pa.array(copies["similarity"]))
        return duplicates.write(scratch, table.take(np.lexsort((copies["quality"], ~kept, numbers))))

    inputs = {"samples": samples.digest, "groups": digest(copies["centre"]), "kept": digest(kept)}
    return str(
        duplicates.stored(sieve.run, Result(duplicates.GROUPS, duplicates.VERSION, inputs=inputs), make)
    )

"""The work of `evaluate`: every model trained and scored, and the files that say how they did."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.errors import DataselectError
from dataselect.evaluation.metrics import accuracy_by, class_metrics, shares
from dataselect.evaluation.retrieval import hits
from dataselect.evaluation.settings import EvaluateSettings
from dataselect.evaluation.subsets import random_like
from dataselect.manifests.columns import to_numpy
from dataselect.stages.evaluate_data import Data
from dataselect.stages.evaluate_models import Trial
from dataselect.stages.evaluate_results import PREDICTIONS
from dataselect.stages.evaluate_test_set import group_names
from dataselect.work.scratch import Scratch

Arm = list[Trial]
"""The models behind one row of the table, one per seed."""


@dataclass(frozen=True, eq=False)
class Scoring:
    pool: Data
    test: Data
    settings: EvaluateSettings
    group: Sequence[str]

    def run(
        self, subsets: Mapping[str, np.ndarray], scratch: Scratch, spare: Callable[[list[str]], None]
    ) -> dict[str, Any]:
        """`subsets` are catalog rows, by name. `spare` is told the models' results before training."""
        compared = {name: self._compared(name, rows) for name, rows in subsets.items()}
        whole = self._arm("whole pool", np.arange(len(self.pool.samples))) if self.settings.whole_pool else []
        every = [*(trial for arms in compared.values() for arm in arms for trial in arm), *whole]
        trials = {trial.result.name: trial for trial in every}
        spare(list(trials))
        found = self._predict(trials)
        self._write(found, scratch)
        return {
            "test_samples": len(self.test.samples),
            "unusable": len(self.pool.split.selection) - len(self.pool.samples),
            "unusable_in_test": len(self.test.split.selection) - len(self.test.samples),
            "groups": self._describe_groups(),
            "manifests": [self._comparison(name, *arms, found) for name, arms in compared.items()],
            "pool": self._scores(whole, found) if whole else None,
        }

    @property
    def _seeds(self) -> range:
        return range(first := self.pool.split.run.seed, first + self.settings.runs)

    def _arm(self, name: str, rows: np.ndarray) -> Arm:
        seeds = self._seeds if self.settings.train == "all" else self._seeds[:1]
        return [Trial(f"{name}, seed {seed}", self.pool, rows, self.settings, seed) for seed in seeds]

    def _compared(self, name: str, catalog_rows: np.ndarray) -> tuple[Arm, Arm]:
        pool = self.pool
        if not len(rows := np.flatnonzero(np.isin(pool.samples.rows, catalog_rows))):
            raise DataselectError(f"No image of {name} can be decoded; give another manifest.")
        labels = pool.samples.classes() if pool.labels is None else pool.labels
        drawn = {seed: random_like(rows, len(pool.samples), labels, seed) for seed in self._seeds}
        randoms = [Trial(f"random, seed {seed}", pool, drawn[seed], self.settings, seed) for seed in drawn]
        return self._arm(name, rows), randoms

    def _predict(self, trials: Mapping[str, Trial]) -> dict[str, list[np.ndarray]]:
        if self.settings.train == "all":  # each shows its own progress
            return {name: trial.predict(self.test) for name, trial in trials.items()}
        found = {}
        with self.pool.split.run.progress.task("evaluate", len(trials), "probes") as advance:
            for name, trial in trials.items():
                found[name] = trial.predict(self.test)
                advance(1)
        return found

    def _write(self, found: Mapping[str, list[np.ndarray]], scratch: Scratch) -> None:
        names = self.test.samples.table(["shard", "key"])
        columns = {"shard": names["shard"], "key": names["key"], "row": self.test.samples.rows}
        columns["target"] = (
            np.arange(len(names), dtype=np.int32) if self.test.labels is None else self.test.labels
        )
        for name, (predicted, *_) in found.items():
            columns |= {f"{name}/predicted": predicted, f"{name}/right": self._right(predicted)}
        with scratch.file(PREDICTIONS) as path:
            pq.write_table(pa.table(columns), path)

    def _right(self, predicted: np.ndarray) -> np.ndarray:
        return (
            hits(predicted, *self._identities) if self.test.labels is None else predicted == self.test.labels
        )

    @cached_property
    def _identities(self) -> list[np.ndarray]:
        """Per side, a number that equal images, or equal captions, share."""
        return [
            np.unique(side, axis=0, return_inverse=True)[1] for side in (self.test.images, self.test.targets)
        ]

    def _metrics(self, predicted: Sequence[np.ndarray]) -> dict[str, float]:
        if self.test.labels is not None:
            return class_metrics(predicted[0], self.test.labels, self._test_groups)
        by_image, by_text = map(self._right, predicted)
        metrics = {"image_to_text": 100 * by_image.mean(), "text_to_image": 100 * by_text.mean()}
        if self._test_groups is not None:
            metrics["worst_group"] = accuracy_by(by_image, self._test_groups).min()
        return {name: float(value) for name, value in metrics.items()}

    def _scores(self, arm: Arm, found: Mapping[str, list[np.ndarray]]) -> dict[str, Any]:
        models = [trial.result.name for trial in arm]
        metrics = [self._metrics(found[model]) for model in models]
        scores = {
            "samples": len(arm[0].rows),
            "metrics": {name: [each[name] for each in metrics] for name in metrics[0]},
            "models": models,
        }
        if self._test_groups is not None:
            by_seed = [accuracy_by(self._right(found[model][0]), self._test_groups) for model in models]
            scores["groups"] = np.transpose(by_seed).tolist()
        return scores

    def _comparison(
        self, name: str, subset: Arm, randoms: Arm, found: Mapping[str, list[np.ndarray]]
    ) -> dict[str, Any]:
        ours, chance = self._scores(subset, found), self._scores(randoms, found)
        gain = {
            key: float(np.mean(own) - np.mean(chance["metrics"][key])) for key, own in ours["metrics"].items()
        }
        in_groups = self._shares(subset[0].rows)
        return {"name": name, "subset": ours, "random": chance, "gain": gain, "group_shares": in_groups}

    @cached_property
    def _group_list(self) -> pa.Array | None:
        names = group_names(self.test.samples, self.group)
        return None if names is None else names.unique().drop_null().sort()

    def _groups(self, data: Data) -> np.ndarray | None:
        """Each sample's place among the test set's groups, or −1."""
        names = group_names(data.samples, self.group)
        if names is None or names.null_count == len(names):
            return None
        return to_numpy(pc.index_in(names, self._group_list).fill_null(-1))

    @cached_property
    def _test_groups(self) -> np.ndarray | None:
        return self._groups(self.test)

    @cached_property
    def _pool_groups(self) -> np.ndarray | None:
        return None if self._test_groups is None else self._groups(self.pool)

    def _shares(self, rows: np.ndarray | slice) -> list[float] | None:
        """None where the pool does not have the test set's groups."""
        if self._pool_groups is None or self._group_list is None or self._pool_groups.max() < 0:
            return None
        return shares(self._pool_groups[rows], len(self._group_list)).tolist()

    def _describe_groups(self) -> dict[str, Any] | None:
        if self._test_groups is None or self._group_list is None:
            return None
        return {
            "by": " and ".join(self.group),
            "names": self._group_list.to_pylist(),
            "test_samples": np.bincount(self._test_groups[self._test_groups >= 0]).tolist(),
            "pool_shares": self._shares(slice(None)),
        }

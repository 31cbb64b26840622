"""Finding and reading a subset's last evaluation in the work directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.parquet as pq

from dataselect.errors import DataselectError
from dataselect.evaluation.table import Table, group_table, scores_table
from dataselect.manifests.columns import to_numpy
from dataselect.model_names import ModelSpec
from dataselect.stages.beside import open_beside
from dataselect.stages.catalog import Selection
from dataselect.stages.run import Run
from dataselect.work.directory import DONE
from dataselect.work.files import read_json
from dataselect.work.results import digest

if TYPE_CHECKING:
    from dataselect.evaluation.probe import Probe
    from dataselect.evaluation.tuning import Network

EVALUATION = "evaluation.json"
PREDICTIONS = "predictions.parquet"
WEIGHTS = "model.safetensors"
CAPTIONS = "captions."  # starts the names of the weights that map captions


def record_name(run: Run, rows: np.ndarray) -> str:
    return f"evaluate.{Selection(run.catalog, np.unique(rows)).digest}"


def pool_state(run: Run) -> str:
    """Changes with the pool's images, labels or captions."""
    return digest([run.catalog.everything().digest, *map(run.catalog.digest, ("label", "caption"))])


def last_evaluation(run: Run, rows: np.ndarray) -> "Evaluation | None":
    """Of the subset with these catalog rows. None if there is none, or if the pool has changed since."""
    record = run.memory.records.get(record_name(run, rows)) if run.memory else None
    if not record or record["pool"] != pool_state(run):
        return None
    return (
        Evaluation(run.work.path, record) if (run.work.path / record["results"][0] / DONE).exists() else None
    )


@dataclass(frozen=True)
class Evaluation:
    """A `kind` is `subset`, `random` or `pool`; the last has no model after `--no-whole-pool`."""

    work: Path
    record: Mapping[str, Any]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The evaluation as if it had been of this subset alone, whose own entries are also at the top."""
        whole = read_json(self.work / self.record["results"][0] / EVALUATION)
        own = whole["manifests"][self.record["place"]]
        return {**whole, **own, "manifests": [own]}

    @property
    def table(self) -> Table:
        return scores_table(self.summary)

    @property
    def group_table(self) -> Table | None:
        return group_table(self.summary, self.summary)

    @property
    def task(self) -> str:
        return self.summary["task"]

    @property
    def train(self) -> str:
        return self.summary["train"]

    @property
    def classes(self) -> Sequence[str]:
        return self.summary["classes"]

    @property
    def model(self) -> ModelSpec:
        return ModelSpec(**self.record["model"])

    @property
    def test_sources(self) -> Sequence[str]:
        return self.record["test_sources"]

    @property
    def labels(self) -> np.ndarray:
        return self._column("target")

    def test_set(self, run: Run) -> tuple[Run, Selection] | None:
        """The scored images, in the order of the predictions. None if they are gone or have changed."""
        try:
            side = open_beside(run, self.test_sources, "the test set")
        except DataselectError:
            return None
        same = side.catalog.everything().digest == self.record["test"]
        return (side, Selection(side.catalog, self._column("row"))) if same else None

    def predictions(self, kind: str) -> np.ndarray:
        """int32 [seeds, test images]: a class, or the test image whose caption was found."""
        return np.array([self._column(f"{model}/predicted") for model in self._models(kind)])

    def right(self, kind: str) -> np.ndarray:
        """bool [seeds, test images]."""
        return np.array([self._column(f"{model}/right") for model in self._models(kind)])

    def weights(self, kind: str, seed: int = 0) -> Path:
        """`seed` counts from the evaluation's first."""
        return self.work / self._models(kind)[seed] / WEIGHTS

    def probe(self, kind: str, seed: int = 0) -> "Probe":
        from safetensors.numpy import load_file

        from dataselect.evaluation.probe import Probe

        return Probe.from_tensors(load_file(self.weights(kind, seed)))

    def network(self, kind: str, seed: int = 0) -> "Network":
        from dataselect.stages.evaluate_tuning import load_network

        return load_network(self.model, self.weights(kind, seed))

    def _models(self, kind: str) -> list[str]:
        return self.summary[kind]["models"] if self.summary[kind] else []

    def _column(self, name: str) -> np.ndarray:
        return to_numpy(
            pq.ParquetFile(self.work / self.record["results"][0] / PREDICTIONS).read([name])[name]
        )

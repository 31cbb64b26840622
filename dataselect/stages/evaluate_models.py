"""The models of an evaluation. Each is a result of its own, so other manifests and test sets reuse it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from dataselect.evaluation.probe import BLOCK, Probe, fit_probe
from dataselect.evaluation.retrieval import fit_matcher, nearest
from dataselect.evaluation.settings import EPOCHS, EvaluateSettings
from dataselect.stages.evaluate_data import Data
from dataselect.stages.evaluate_results import CAPTIONS, WEIGHTS
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

VERSION = 2


@dataclass(frozen=True, eq=False)
class Trial:
    """One model, trained on some of the pool."""

    name: str
    pool: Data
    rows: np.ndarray  # ascending positions in `pool`
    settings: EvaluateSettings
    seed: int  # a probe needs none

    @property
    def result(self) -> Result:
        settings: dict[str, Any] = {**self.pool.split.model.identity, "train": self.settings.train}
        if self.settings.train == "all":
            epochs = self.settings.epochs or EPOCHS
            settings |= {"epochs": epochs, "learning_rate": self.settings.learning_rate, "seed": self.seed}
        inputs = {"pool": self.pool.split.digest, "rows": digest(self.rows)}
        return Result("evaluate-model", VERSION, settings, inputs)

    def train(self) -> Path:
        """The file of its weights."""
        run = self.pool.split.run
        return run.work.build(self.result, self._make, run.progress) / WEIGHTS

    def _make(self, scratch: Scratch) -> dict[str, Any]:
        if self.settings.train == "head":
            tensors = self._probe()
        else:
            from dataselect.stages.evaluate_tuning import fine_tune

            tensors = fine_tune(self, scratch)
        with scratch.file(WEIGHTS) as path:
            path.write_bytes(save(tensors))
        return {"samples": len(self.rows)}

    def _probe(self) -> dict[str, np.ndarray]:
        images, labels = self.pool.images, self.pool.labels
        if labels is None:
            of_images, of_captions = fit_matcher(images, self.pool.targets, self.rows)
            return of_images.tensors() | of_captions.tensors(CAPTIONS)
        some = slice(None, None, -(-len(labels) // (BLOCK // 4)))
        return fit_probe(images, labels, self.rows).calibrated(images[some], labels[some]).tensors()

    def predict(self, test: Data) -> list[np.ndarray]:
        """Each test image's class; or each image's nearest caption, and each caption's nearest image."""
        weights = self.train()
        tensors = load_file(weights)
        if self.settings.train == "all":
            from dataselect.stages.evaluate_tuning import outputs

            parts = outputs(weights, test, self.name)
        else:
            probe = Probe.from_tensors(tensors)
            parts = (probe(test.images[start : start + BLOCK]) for start in range(0, len(test.images), BLOCK))
        if test.labels is not None:
            return [np.concatenate([part.argmax(1) for part in parts]).astype(np.int32)]
        images, captions = np.concatenate(list(parts)), Probe.from_tensors(tensors, CAPTIONS)(test.targets)
        return [nearest(images, captions), nearest(captions, images)]

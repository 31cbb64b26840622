"""The quality benchmark's data sets, and their features and rankings as the product makes them."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from quality_spurious import write_spurious

import dataselect
from dataselect.arrays import Concepts
from dataselect.model_names import ModelSpec
from dataselect.stages.choosing import Scope
from dataselect.stages.encode import Encoded
from dataselect.stages.features import image_features
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import open_run

NAMES = ("cub", "caltech", "cifar10n", "spurious")


@dataclass(frozen=True)
class Split:
    source: str
    work: Path

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        with open_run("quality", self.source, {"work": self.work}) as run:
            return Scope().candidates(run).table(["shard", "key", "label", "group"]).to_pydict()

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array(self.columns["label"], np.int32)

    def features(self, model: str) -> np.ndarray:
        with open_run("quality", self.source, {"work": self.work}) as run:
            features = image_features(run, ModelSpec.parse(model), Scope().candidates(run))
            run.make(features.step)
            assert features.store.usable.all()
            return features.store.embeddings(np.zeros).astype(np.float32)

    def encoded(self) -> tuple[Concepts, np.ndarray]:
        """The concepts and embeddings that rankings now use."""
        with open_run("quality", self.source, {"work": self.work}) as run:
            encoded = Encoded.describe(run, Recipe.remembered(run), Scope().candidates(run))
            run.make(encoded.step)
            return encoded.concepts(np.zeros), encoded.store.embeddings(np.zeros).astype(np.float32)

    def prepare(self, backbone: str, seed: int) -> None:
        """Later rankings use this backbone, and an SAE trained with this seed."""
        dataselect.extract(self.source, backbone=backbone, work=self.work)
        dataselect.train_sae(self.source, seed=seed, work=self.work)

    def rank(self, **options: Any) -> np.ndarray:
        """All rows, best first."""
        ranked = dataselect.rank(self.source, work=self.work, **options).manifest.table.to_pydict()
        rows = {
            name: row for row, name in enumerate(zip(self.columns["shard"], self.columns["key"], strict=True))
        }
        return np.array([rows[name] for name in zip(ranked["shard"], ranked["key"], strict=True)])


def splits(name: str, data: Path, work: Path) -> tuple[Split, Split]:
    """Training and test images."""
    folder = data / name
    if name == "spurious":
        write_spurious(data, folder := work / name)
    return Split(f"{folder}/train-*", work), Split(f"{folder}/test-*", work)


def own_cub(data, folder):
    """A pool of its own keeps its own settings, and still shares the cached features."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in (data / "cub").glob("train-*"):
        if not (folder / shard.name).exists():
            shutil.copyfile(shard, folder / shard.name)
    return folder

"""What `evaluate` trains on and tests on: the samples, their targets and their frozen features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dataselect.arrays import Allocate
from dataselect.evaluation.settings import CAPTION_MODEL
from dataselect.model_names import ModelSpec, is_open_clip
from dataselect.stages.catalog import Selection
from dataselect.stages.features import Features, image_features
from dataselect.stages.mimic_vectors import text_features
from dataselect.stages.run import Run
from dataselect.work.results import digest


@dataclass(frozen=True, eq=False)
class Split:
    """The pool's or the test set's samples. Describing them imports no torch."""

    run: Run
    model: ModelSpec
    selection: Selection
    labels: np.ndarray | None  # per selected sample; None where captions are the targets

    @cached_property
    def features(self) -> list[Features]:
        """Of the images and, if they are the targets, of the captions."""
        found = [image_features(self.run, self.model, self.selection)]
        if self.labels is None:
            found.append(text_features(self.run, caption_model(self.model), self.selection, clip=True))
        return found

    @cached_property
    def digest(self) -> str:
        """Of the images and their targets."""
        targets = self.run.catalog.digest("caption") if self.labels is None else digest(self.labels)
        return digest([self.selection.digest, targets])

    def load(self, allocate: Allocate) -> "Data":
        for each in self.features:
            if not each.step.done():
                each.step.make()
        store = self.features[0].store
        samples = self.selection.only(store.usable)
        if self.labels is not None:
            return Data(self, samples, store.embeddings(allocate), self.labels[store.usable])
        captions = text_features(self.run, caption_model(self.model), samples, clip=True)
        return Data(self, samples, store.embeddings(allocate), captions.store.embeddings(allocate))


@dataclass(frozen=True, eq=False)
class Data:
    """The samples of a split that could be decoded. Large arrays are mapped."""

    split: Split
    samples: Selection
    images: np.ndarray  # float16 [samples, width]
    targets: np.ndarray  # int32 classes, or the captions' float16 [samples, width]

    @property
    def labels(self) -> np.ndarray | None:
        return self.targets if self.targets.ndim == 1 else None


def caption_model(model: ModelSpec) -> ModelSpec:
    """The model itself if it has a text tower."""
    return model if is_open_clip(model) else ModelSpec.parse(CAPTION_MODEL)

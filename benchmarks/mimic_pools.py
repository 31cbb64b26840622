"""The data sets with planted or real mistakes, as pools that the product reads."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dataselect
from dataselect.mimic.settings import IMAGE_MODEL
from dataselect.model_names import ModelSpec
from dataselect.stages.features import image_features
from dataselect.stages.run import open_run

CPU = torch.device("cpu")
FIELDS = ("shard", "key", "label", "label_name", "caption", "aggregate", "worst")
CACHED = ("features", "text-features", "class-names")
TRAINED = ("mimic-reference", "mimic-train", "mimic-votes")


@cache
def scratch():
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory()


@cache
def borrowed(work):
    """A work directory that shares only a model's outputs with `work`, so planted labels stay out of that."""
    own = Path(tempfile.mkdtemp(dir=scratch().name))
    for stage in CACHED:
        (work / stage).mkdir(parents=True, exist_ok=True)
        (own / stage).symlink_to((work / stage).resolve())
    return own


@dataclass(frozen=True)
class Split:
    data: Path
    cache: Path
    name: str
    part: str = "train"
    model: str = IMAGE_MODEL

    @property
    def source(self):
        return f"{self.data / self.name}/{self.part}-*"

    @property
    def work(self):
        return borrowed(self.cache)

    @cached_property
    def _read(self):
        names = self.data / self.name / "classes.txt"
        options = {"work": self.work, "class_names": names if names.exists() else None}
        options |= {"metadata": "", "label": "", "caption": ""}
        with open_run("benchmark", self.source, options) as run:
            features = image_features(run, ModelSpec.parse(self.model), run.catalog.everything())
            run.make(features.step)
            return run.catalog.table(FIELDS), features.store.embeddings(np.zeros).astype(np.float32)

    @property
    def vectors(self):
        return self._read[1]

    def column(self, name):
        return self._read[0][name].to_numpy()

    def labels(self, noise, seed):
        """`noise` is a column of people's labels, or the share that is flipped to another class at random."""
        if isinstance(noise, str):
            return self.column(noise)
        truth, random = self.column("label"), np.random.default_rng(seed)
        classes = truth.max() + 1
        other = (truth + random.integers(1, classes, len(truth))) % classes
        return np.where(random.random(len(truth)) < noise, other, truth)

    def train(self, given, role="label", **settings):
        """`mimic-train` with `given` in place of the labels or captions. Labels may be masked, or text."""
        table = self._read[0].select(["shard", "key"]).append_column("given", pa.array(given))
        pq.write_table(table, path := Path(tempfile.mkdtemp(dir=scratch().name), "given.parquet"))
        settings |= {"metadata": path, "on": "key", role: "given", "model": self.model}
        return dataselect.mimic_train(self.source, work=self.work, **settings)

    def forget(self):
        """So that a timing is of work, and not of a look-up."""
        for stage in TRAINED:
            shutil.rmtree(self.work / stage, ignore_errors=True)

    def dropped(self, votes=None):
        """What `filter --mimic` leaves out after the last `train`."""
        kept = dataselect.filter(self.source, work=self.work, mimic=True, votes=votes).manifest.table
        names = set(zip(kept["shard"].to_pylist(), kept["key"].to_pylist(), strict=True))
        return np.array(
            [name not in names for name in zip(self.column("shard"), self.column("key"), strict=True)]
        )

    def accuracy(self, outcome):
        head = load_file(outcome.summary["model"])
        logits = F.linear(F.normalize(torch.tensor(self.vectors)), head["head.weight"], head["head.bias"])
        return 100 * np.mean(logits.argmax(1).numpy() == self.column("label"))


def f1(dropped, wrong):
    return 200 * (dropped & wrong).sum() / (dropped.sum() + wrong.sum())


def uphill(merit):
    """The integer, reached from 0, whose two neighbours are no better. Cache a costly `merit`."""
    best, last = 0, None
    while best != last:
        best, last = max(best, best - 1, best + 1, key=merit), best
    return best

"""The data sets with planted or real mistakes, as pools that the product reads."""

import argparse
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


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--data", type=Path, default=Path("../shared/data"))
    made.add_argument("--work", type=Path, default=Path("dataselect-work"))
    made.add_argument("--seeds", type=int, default=3)
    return made


@cache
def scratch():
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Split:
    """A copy of one split, so that the planted labels are never remembered for the original."""

    data: Path
    work: Path
    name: str
    part: str = "train"

    @cached_property
    def source(self):
        folder = Path(scratch().name, self.name, self.part)
        folder.mkdir(parents=True, exist_ok=True)
        for shard in (self.data / self.name).glob(f"{self.part}-*"):
            shutil.copy2(shard, folder)
        return folder

    @cached_property
    def _read(self):
        names = self.data / self.name / "classes.txt"
        options = {"work": self.work, "class_names": names if names.exists() else None}
        with open_run(
            "benchmark", self.source, {**options, "metadata": "", "label": "", "caption": ""}
        ) as run:
            features = image_features(run, ModelSpec.parse(IMAGE_MODEL), run.catalog.everything())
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
        return dataselect.mimic_train(
            self.source, work=self.work, metadata=path, on="key", **{role: "given"}, **settings
        )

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


def print_header(*names):
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)


def print_row(*cells):
    """A list of figures is shown as its mean, and its range where it has one."""

    def shown(cell):
        if isinstance(cell, str):
            return cell
        low, high = np.min(cell), np.max(cell)
        return f"{np.mean(cell):.1f}" + (f" ({low:.1f}–{high:.1f})" if high - low >= 0.05 else "")

    print(f"| {' | '.join(map(shown, cells))} |", flush=True)

"""What `filter` asks of Grad-Mimic: stage 2's verdict on each candidate, and the CLIP score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import DataselectError
from dataselect.manifests.columns import to_numpy
from dataselect.mimic.settings import IMAGE_MODEL, VOTERS, MimicSettings
from dataselect.stages.catalog import Selection
from dataselect.stages.mimic_inputs import Inputs, having, resolve
from dataselect.stages.mimic_train import SCORES, STAGE, Training
from dataselect.stages.run import Run
from dataselect.work.directory import Make
from dataselect.work.plan import Step
from dataselect.work.results import Result
from dataselect.work.scratch import Scratch

VALUES = "values.parquet"
BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class Verdict:
    """A value per candidate. One that has no label, or cannot be decoded, gets NaN and is not kept."""

    mimic_score: np.ndarray  # float32: the mean over epochs
    keep_probability: np.ndarray  # float32
    keep: np.ndarray  # bool
    summary: dict[str, Any]  # estimated_noise, retention, retention_per_class, mean_score


def mimic_steps(run: Run, candidates: Selection) -> list[Step]:
    return [Training.remembered(run, candidates).step()]


def judge(run: Run, candidates: Selection, votes: Sequence[str] = VOTERS) -> Verdict:
    """Train as `mimic-train` last did, if that is lacking, and join the votes."""
    training = Training.remembered(run, candidates)
    run.make(training.step())
    result = Result("mimic-votes", 1, {"votes": list(votes)}, {"training": training.result.fingerprint})
    values = _stored(
        run, result, lambda scratch: _vote(training, votes, scratch), training.inputs, candidates
    )
    probability = values["keep_probability"]
    return Verdict(values["mimic_score"], probability, probability >= 0.5, run.work.summary(result))


def _vote(training: Training, votes: Sequence[str], scratch: Scratch) -> dict[str, Any]:
    from dataselect.mimic.votes import keep_probability

    run, settings = training.run, training.settings
    file = pq.ParquetFile(run.work.folder(training.result) / SCORES)
    weights = scratch.allocate((settings.epochs, file.metadata.num_rows), np.float32)
    for epoch, row in enumerate(weights, 1):
        row[:] = file.read([f"weight_{epoch}"]).column(0)
    table = file.read(["candidate", "mimic_score", "reference_probability"])
    with run.progress.task("join votes", len(table), "samples") as advance:
        probability = keep_probability(
            weights, table["reference_probability"].to_numpy(), votes, settings.seed
        )
        advance(len(table))
    with scratch.file(VALUES) as path:
        pq.write_table(table.select([0, 1]).append_column("keep_probability", pa.array(probability)), path)
    trained, keep = run.work.summary(training.result), probability >= 0.5
    named = [name for name in ("label_name", "label") if name in file.schema_arrow.names]
    return {
        "estimated_noise": trained["estimated_noise"],
        "mean_score": trained["mean_score"],
        "retention": float(keep.mean()),
        "retention_per_class": _retention(file.read(named[:1]).column(0), keep) if named else {},
    }


def _retention(classes: pa.ChunkedArray, keep: np.ndarray) -> dict[str, float]:
    """The share kept of each class, the lowest first."""
    table = pa.table({"class": classes, "keep": keep.astype(np.float64)}).drop_null()
    shares = (
        table.group_by("class")
        .aggregate([("keep", "mean")])
        .sort_by([("keep_mean", "ascending"), ("class", "ascending")])
    )
    return {str(row["class"]): row["keep_mean"] for row in shares.to_pylist()}


def _pairs(run: Run, candidates: Selection) -> Inputs:
    """By `mimic-train`'s model, if that was trained on captions."""
    if not len(having(candidates, "has_image", "caption")):
        raise DataselectError(
            "clip_score needs samples with an image and a caption; name its field with --caption."
        )
    trained = resolve(run, MimicSettings(**run.remembered(STAGE)))
    settings = MimicSettings(task="clip", model=trained.model if trained.task == "clip" else IMAGE_MODEL)
    return Inputs.describe(run, settings, candidates, texts=False)


def clip_score_steps(run: Run, candidates: Selection) -> list[Step]:
    return _pairs(run, candidates).steps


def clip_scores(run: Run, candidates: Selection) -> np.ndarray:
    """float32: the cosine of each candidate's image and caption; NaN where it lacks one."""
    inputs = _pairs(run, candidates)
    run.make(*inputs.steps)

    def make(scratch: Scratch) -> dict[str, Any]:
        images, texts = inputs.vectors(scratch.allocate), inputs.caption_vectors(scratch.allocate)
        spans = (slice(start, start + BLOCK_ROWS) for start in range(0, len(images), BLOCK_ROWS))
        scores = np.concatenate([_cosines(images[span], texts[span]) for span in spans])
        with scratch.file(VALUES) as path:
            pq.write_table(
                pa.table({"candidate": np.flatnonzero(inputs.features.store.usable), "clip_score": scores}),
                path,
            )
        return {"samples": len(scores)}

    return _stored(run, Result("clip-score", 1, inputs={"pairs": inputs.digest}), make, inputs, candidates)[
        "clip_score"
    ]


def _cosines(images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    images, texts = images.astype(np.float32), texts.astype(np.float32)
    return np.vecdot(images, texts) / np.sqrt(np.vecdot(images, images) * np.vecdot(texts, texts))


def _stored(
    run: Run, result: Result, make: Make, inputs: Inputs, candidates: Selection
) -> dict[str, np.ndarray]:
    """A result's columns, made if they are lacking, with each value in its candidate's place."""
    table = pq.ParquetFile(run.work.build(result, make, run.progress) / VALUES).read()
    if run.memory:  # so that `clean` spares it
        run.memory.write(f"{run.stage}.{result.stage}", {"results": [result.name]})
    places = np.searchsorted(candidates.rows, inputs.selection.rows[to_numpy(table["candidate"])])
    columns = {name: np.full(len(candidates), np.nan, np.float32) for name in table.column_names[1:]}
    for name, column in columns.items():
        column[places] = to_numpy(table[name])
    return columns

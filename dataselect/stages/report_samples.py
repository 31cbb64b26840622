"""The parts of a report that need no concepts: picks, gains, mimic scores, classes and rejects."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from dataselect.manifests.columns import from_numpy, to_numpy
from dataselect.manifests.rows import read_rows
from dataselect.reporting.content import Content, Gains, Rejects, Retention
from dataselect.reporting.page import number
from dataselect.stages import mimic_train
from dataselect.stages.catalog import Selection
from dataselect.stages.indexing import describe_index
from dataselect.stages.rank import RANKING
from dataselect.stages.report_gallery import Gallery, label_of
from dataselect.stages.report_subset import Subset, locate
from dataselect.stages.run import Run
from dataselect.stages.store import Store
from dataselect.work.directory import DONE
from dataselect.work.files import read_json
from dataselect.work.results import Result

PICKS = 12
LAST_PICKS = 6
LOWEST = 18
REASONS = 12
NAMES = ["shard", "key"]


def add_picks(content: Content, subset: Subset, gallery: Gallery) -> None:
    """The two ends of the manifest, unless its order means nothing."""
    rows, places = subset.rows, np.arange(len(subset.rows))
    ranks = subset.scores("rank")
    if ranks is None and (not subset.manifest.has_keys or (np.diff(rows) > 0).all()):
        content.picks["some"] = [gallery.card(row) for row in rows[:: max(len(rows) // PICKS, 1)][:PICKS]]
        return
    for kind, shown in (("first", places[:PICKS]), ("last", places[PICKS:][-LAST_PICKS:])):
        if len(shown):
            content.picks[kind] = [gallery.card(rows[at], f"#{subset.positions[at] + 1:,}") for at in shown]


def add_ranking(content: Content, subset: Subset, store: Store | None, gallery: Gallery) -> None:
    """The picks' gains; and where the whole ranking is still stored, those past the cut and its end."""
    gains, cut = subset.scores("gain"), len(subset.rows)
    if gains is not None and (found := _whole_ranking(subset, store.family.fingerprint if store else None)):
        (path, gains), cut = found, len(subset.manifest)
        places = np.arange(max(cut, len(gains) - LAST_PICKS), len(gains))
        ends = zip(places + 1, locate(subset.run, read_rows(path, NAMES, places)), strict=True)
        if end := [gallery.card(row, f"#{place:,}") for place, row in ends if row >= 0]:
            content.picks["end"] = end
    if gains is not None and len(finite := gains[np.isfinite(gains)]) and finite.min() < finite.max():
        content.gains = Gains(gains, cut)
    else:
        content.absent["Gain against budget"] = "The manifest holds no gains of a ranking."


def _whole_ranking(subset: Subset, concepts: str | None) -> tuple[Path, np.ndarray] | None:
    """The file and the gains of the stored ranking that the manifest was cut from, if just one can be it."""
    own = subset.manifest.table
    if not subset.manifest.has_keys or own["gain"].null_count:
        return None
    head, fitting = own.select(NAMES).slice(0, PICKS), []
    for path in _rankings_like(subset, concepts):
        gains = to_numpy(pq.ParquetFile(path).read(["gain"])["gain"])
        starts_alike = np.array_equal(gains[: len(own)], to_numpy(own["gain"]), equal_nan=True)
        if starts_alike and read_rows(path, NAMES, np.arange(len(head))).to_pydict() == head.to_pydict():
            fitting.append((path, gains))
    return fitting[0] if len(fitting) == 1 else None


def _rankings_like(subset: Subset, concepts: str | None) -> Iterator[Path]:
    """Rankings of other settings or concepts can start alike, with the same typical picks."""
    settings = subset.manifest.recipe.get("rank", {})
    named = settings.keys() - {"per_class"}  # which is stored as off for a pool without labels
    for path in subset.run.work.path.glob(f"rank/*/{DONE}"):
        stored = read_json(path)
        same_concepts = concepts is None or stored["inputs"]["concepts"] in (None, concepts)
        if same_concepts and all(stored["settings"].get(name) == settings[name] for name in named):
            yield path.with_name(RANKING)


def add_lowest_scores(content: Content, subset: Subset, gallery: Gallery) -> None:
    """Of the whole pool where its scores are at hand, since the lowest are the ones that were dropped."""
    if path := _pool_scores(subset.run):
        lowest = _lowest(scores := to_numpy(pq.ParquetFile(path).read(["mimic_score"])["mimic_score"]))
        rows, content.lowest_of_pool = locate(subset.run, read_rows(path, NAMES, lowest)), True
    elif (own := subset.scores("mimic_score")) is not None:
        lowest = _lowest(scores := own)
        rows = subset.rows[lowest]
    else:
        content.absent["Lowest mimic scores"] = "No mimic-train has scored the pool as it is now."
        return
    content.lowest = [
        gallery.card(row, number(score), tag=subset.fate(row))
        for row, score in zip(rows, scores[lowest], strict=True)
        if row >= 0
    ]


def _pool_scores(run: Run) -> Path | None:
    """Those of the last `mimic-train`, unless images or labels have changed since."""
    record = run.memory and run.memory.records.get(mimic_train.STAGE)
    if not record or record["catalog"] != run.catalog.results[0].name:
        return None
    result = Result(**record["result"])
    return run.work.folder(result) / mimic_train.SCORES if run.work.has(result) else None


def _lowest(scores: np.ndarray) -> np.ndarray:
    scored = np.flatnonzero(np.isfinite(scores))
    return scored[np.argsort(scores[scored], kind="stable")[:LOWEST]]


def add_retention(content: Content, compared: Selection, kept: np.ndarray) -> None:
    if (classes := compared.classes()) is None:
        content.absent["Retention per class"] = "The pool has no labels."
        return
    examples = np.zeros(classes.max() + 1, np.int64)
    examples[classes] = np.arange(len(classes))
    labels = compared.catalog.take(["label", "label_name"], compared.rows[examples]).to_pylist()
    content.retention = Retention.of([label_of(row) or "no label" for row in labels], classes, kept)


def add_rejects(content: Content, run: Run, store: Store | None) -> None:
    counts, examples = Counter[str](), dict[str, str]()
    for shard, key, reason in _rejects(run, store):
        counts[reason] += 1
        examples.setdefault(reason, f"{shard} {key}")
    reasons = [(reason, count, examples[reason]) for reason, count in counts.most_common(REASONS)]
    content.rejects = Rejects(reasons, counts.total(), list(run.bad_shards.values()))


def _rejects(run: Run, store: Store | None) -> Iterator[tuple[str, str, str]]:
    """Each unusable sample's shard, key and reason."""
    has_images = any(entry.images for entry in run.catalog.entries)
    for entry in run.catalog.entries:
        found = dict(store.rejects(entry)) if store else {}
        if run.catalog.summary.get("rejects"):
            found.update(run.work.summary(describe_index(run.pool.root, entry.shard))["rejects"])
        if has_images and entry.images < entry.samples:
            index = pq.ParquetFile(entry.index).read(["key", "has_image"])
            lacking = from_numpy(np.flatnonzero(~to_numpy(index["has_image"])))
            found.update(dict.fromkeys(index["key"].take(lacking).to_pylist(), "it has no image"))
        yield from ((entry.shard.name, key, reason) for key, reason in found.items())

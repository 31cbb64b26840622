"""The parts of a report that need no concepts: picks, gains, mimic scores, classes and rejects."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.manifests.columns import from_numpy, to_numpy
from dataselect.reporting.content import Card, Content, Gains, Rejects, Retention
from dataselect.reporting.page import number
from dataselect.stages import mimic_train
from dataselect.stages.catalog import Selection
from dataselect.stages.indexing import describe_index
from dataselect.stages.rank import RANKING
from dataselect.stages.report_gallery import Gallery, label_of
from dataselect.stages.report_subset import Subset, locate
from dataselect.stages.run import Run
from dataselect.stages.store import Store
from dataselect.work.results import Result

PICKS = 12
LAST_PICKS = 6
LOWEST = 18
REASONS = 12


def add_picks(content: Content, subset: Subset, gallery: Gallery) -> None:
    """The two ends of the manifest; and of the ranking that it was cut from, the gains and the end."""
    rows, ranks, gains = subset.rows, subset.scores("rank"), subset.scores("gain")
    numbers = (
        subset.positions + 1 if ranks is None else np.where(np.isnan(ranks), subset.positions + 1, ranks)
    )

    def cards(places: np.ndarray) -> list[Card]:
        return [gallery.card(rows[place], f"#{numbers[place]:,.0f}") for place in places]

    places = np.arange(len(rows))
    if ranks is None and (not subset.manifest.has_keys or (np.diff(rows) > 0).all()):
        content.picks["some"] = cards(places[:: max(len(rows) // PICKS, 1)][:PICKS])
    else:
        content.picks["first"] = cards(places[:PICKS])
        if len(rows) > PICKS:
            content.picks["last"] = cards(places[PICKS:][-LAST_PICKS:])
    cut = len(rows)
    if gains is not None and (ranking := _whole_ranking(subset)) is not None:
        gains, cut = to_numpy(ranking["gain"]), len(subset.manifest)
        start = max(cut, len(ranking) - LAST_PICKS)
        ends = enumerate(locate(subset.run, ranking.slice(start)), start + 1)
        if end := [gallery.card(row, f"#{place:,}") for place, row in ends if row >= 0]:
            content.picks["end"] = end
    if gains is not None and len(np.unique(gains[np.isfinite(gains)])) > 1:
        content.gains = Gains(gains, cut)
    else:
        content.absent["Gain against budget"] = "The manifest holds no gains of a ranking."


def _whole_ranking(subset: Subset) -> pa.Table | None:
    """The stored ranking that starts with the manifest's rows, if there is one."""
    own, columns = subset.manifest.table, ["shard", "key", "gain"]
    if not subset.manifest.has_keys or own["gain"].null_count:
        return None
    gains = to_numpy(own["gain"])
    for path in sorted(subset.run.work.path.glob(f"rank/*/{RANKING}")):
        file = pq.ParquetFile(path)
        if np.array_equal(to_numpy(file.read(["gain"])["gain"])[: len(own)], gains, equal_nan=True):
            ranking = file.read(columns)
            head = ranking.slice(0, len(own))
            if all(head[name].equals(own[name].cast(head[name].type)) for name in columns[:2]):
                return ranking
    return None


def add_lowest_scores(content: Content, subset: Subset, gallery: Gallery) -> None:
    """Of the whole pool where its scores are at hand, since the lowest are the ones that were dropped."""
    if (table := _pool_scores(subset.run)) is not None:
        lowest = _lowest(scores := to_numpy(table["mimic_score"]))
        rows, content.lowest_of_pool = locate(subset.run, table.take(from_numpy(lowest))), True
    elif (own := subset.scores("mimic_score")) is not None:
        lowest = _lowest(scores := own)
        rows = subset.rows[lowest]
    else:
        content.absent["Lowest mimic scores"] = "No mimic-train has scored the pool as it is now."
        return
    content.lowest = [
        gallery.card(row, number(score), kept=bool(subset.kept[row]) if content.lowest_of_pool else None)
        for row, score in zip(rows, scores[lowest], strict=True)
        if row >= 0
    ]


def _pool_scores(run: Run) -> pa.Table | None:
    """Those of the last `mimic-train`, unless images or labels have changed since."""
    record = run.memory and run.memory.records.get(mimic_train.STAGE)
    if not record or record["catalog"] != run.catalog.results[0].name:
        return None
    result = Result(**record["result"])
    if not run.work.has(result):
        return None
    return pq.ParquetFile(run.work.folder(result) / mimic_train.SCORES).read(["shard", "key", "mimic_score"])


def _lowest(scores: np.ndarray) -> np.ndarray:
    scored = np.flatnonzero(np.isfinite(scores))
    return scored[np.argsort(scores[scored], kind="stable")[:LOWEST]]


def add_retention(content: Content, compared: Selection, kept: np.ndarray) -> None:
    if (classes := compared.classes()) is None:
        content.absent["Retention per class"] = "The pool has no labels."
        return
    examples = np.zeros(classes.max() + 1, np.int64)
    examples[classes] = np.arange(len(classes))
    labels = compared.table(["label", "label_name"]).take(from_numpy(examples)).to_pylist()
    content.retention = Retention.of([label_of(row) or "no label" for row in labels], classes, kept)


def add_rejects(content: Content, run: Run, store: Store | None) -> None:
    counts, examples = Counter[str](), {}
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

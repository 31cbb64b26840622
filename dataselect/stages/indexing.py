"""Reading each new shard once, for its keys, its small fields and a digest of its images."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from dataselect.errors import BadShard, DataselectError, PendingShard
from dataselect.pool.model import Annotations, Pool, Shard
from dataselect.pool.sources import file_stamp, redact
from dataselect.progress import Progress, Silent
from dataselect.stages.catalog import Catalog, Entry
from dataselect.threads import ordered_map
from dataselect.work.directory import Work
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch
from dataselect.work.sharing import Cluster

INDEX = "index.parquet"
CATALOG = "catalog.parquet"

Task = tuple[Shard, Result]  # a shard and its index


@dataclass(frozen=True)
class Indexed:
    catalog: Catalog
    bad: Mapping[str, str]  # shard: what is wrong with it
    pending: tuple[str, ...]


@dataclass(frozen=True)
class Readers:
    """Who reads the new shards: threads here, or a Ray cluster."""

    workers: int
    ray: str | None
    progress: Progress


def describe_index(root: str, shard: Shard) -> Result:
    # A stamp tells versions of one file apart, not files of two pools; hence the root.
    return Result("index", 1, inputs={"pool": digest(root), "shard": shard.unit, "stamp": shard.stamp})


def describe_catalog(indexes: Sequence[Result], annotations: Annotations) -> Result:
    settings = {name: getattr(annotations, name) for name in ("label", "caption", "on")}
    inputs = {
        "shards": digest([index.fingerprint for index in indexes]),
        "metadata": digest([_stamp(path) for path in annotations.metadata]),
        "class names": annotations.class_names and _stamp(annotations.class_names),
    }
    return Result("catalog", 1, settings, inputs)


def _stamp(path: str) -> str:
    return digest([redact(path), file_stamp(path)])


def index_pool(work: Work, pool: Pool, annotations: Annotations, readers: Readers) -> Indexed:
    """The catalog of all readable shards. With nothing new, this reads one small file."""
    indexes = {shard: describe_index(pool.root, shard) for shard in pool.shards}
    result = describe_catalog(list(indexes.values()), annotations)
    failures = {} if work.has(result) else _index_shards(work, indexes, readers)
    if failures:
        indexes = {shard: index for shard, index in indexes.items() if shard not in failures}
        result = describe_catalog(list(indexes.values()), annotations)
    if not indexes:
        raise DataselectError(str(next(iter(failures.values()))))
    work.build(result, lambda scratch: _make_catalog(work, indexes, annotations, scratch), readers.progress)
    return Indexed(
        _open_catalog(work, result, indexes),
        {shard.unit: str(error) for shard, error in failures.items() if isinstance(error, BadShard)},
        (
            *pool.pending,
            *(shard.name for shard, error in failures.items() if isinstance(error, PendingShard)),
        ),
    )


def _index_shards(
    work: Work, indexes: Mapping[Shard, Result], readers: Readers
) -> dict[Shard, DataselectError]:
    """The failures, in pool order. Shards that another run is reading come last, so two runs share them."""
    new = [(shard, index) for shard, index in indexes.items() if not work.has(index)]
    failures = {}
    if new:
        with readers.progress.task("index", len(new), "shards") as advance:
            for (shard, index), error in _attempts(work, new, readers):
                failures[shard] = error
                advance(int(bool(error) or work.has(index)))
            for shard, index in new:
                if not (failures[shard] or work.has(index)):
                    failures[shard] = _attempt(work, (shard, index), wait=True)
                    advance(1)
    return {shard: error for shard, _ in new if (error := failures[shard])}


def _attempts(
    work: Work, new: Sequence[Task], readers: Readers
) -> Iterator[tuple[Task, DataselectError | None]]:
    if readers.ray:
        return Cluster.connect(readers.ray, work, threads=1).map(partial(_attempt, work), new)
    return zip(new, ordered_map(partial(_attempt, work), new, readers.workers), strict=True)


def _attempt(work: Work, task: Task, wait: bool = False) -> DataselectError | None:
    shard, index = task
    try:
        work.build(index, partial(_make_index, shard), Silent(), wait)
    except (BadShard, PendingShard) as error:
        return error
    return None


def _make_index(shard: Shard, scratch: Scratch) -> dict[str, Any]:
    from dataselect.pool.index import index_shard, write_index

    index = index_shard(shard)
    with scratch.file(INDEX) as path:
        write_index(index, path)
    images = sum(index.table["has_image"].to_pylist())
    return {
        "digest": index.digest,
        "samples": index.table.num_rows,
        "images": images,
        "rejects": index.rejects,
    }


def _make_catalog(
    work: Work, indexes: Mapping[Shard, Result], annotations: Annotations, scratch: Scratch
) -> dict[str, Any]:
    from dataselect.pool.catalog import write_catalog

    files = [(shard, work.folder(index) / INDEX) for shard, index in indexes.items()]
    with scratch.file(CATALOG) as path:
        summary = asdict(write_catalog(files, annotations, path))
    shards = [work.summary(index) for index in indexes.values()]
    return {
        **summary,
        "shards": [(shard["digest"], shard["samples"], shard["images"]) for shard in shards],
        "rejects": sum(len(shard["rejects"]) for shard in shards),
        "empty_shards": sum(not shard["samples"] for shard in shards),
    }


def _open_catalog(work: Work, result: Result, indexes: Mapping[Shard, Result]) -> Catalog:
    summary = work.summary(result)
    entries = _entries(work, indexes, summary["shards"])
    return Catalog(entries, work.folder(result) / CATALOG, summary, [result, *indexes.values()])


def _entries(
    work: Work, indexes: Mapping[Shard, Result], facts: Sequence[Sequence[Any]]
) -> tuple[Entry, ...]:
    starts = itertools.accumulate((samples for _, samples, _ in facts), initial=0)
    return tuple(
        Entry(shard, content, start, samples, images, os.path.join(work.path, index.name, INDEX))
        for (shard, index), (content, samples, images), start in zip(
            indexes.items(), facts, starts, strict=False
        )
    )


def foresee_pool(work: Work, pool: Pool, annotations: Annotations) -> Indexed:
    """`index_pool` for a dry run, which writes nothing: unread shards get sizes by their bytes."""
    indexes = {shard: describe_index(pool.root, shard) for shard in pool.shards}
    result = describe_catalog(list(indexes.values()), annotations)
    if work.has(result):
        return Indexed(_open_catalog(work, result, indexes), {}, pool.pending)
    known = {shard: work.summary(index) for shard, index in indexes.items() if work.has(index)}
    per_byte = _samples_per_byte(pool, known)
    facts = []
    for shard, index in indexes.items():
        guess = {"digest": index.fingerprint, "samples": max(1, round(per_byte * shard.size))}
        found = known.get(shard, guess)
        facts.append((found["digest"], found["samples"], found["samples"]))
    return Indexed(Catalog(_entries(work, indexes, facts), None), {}, pool.pending)


def _samples_per_byte(pool: Pool, known: Mapping[Shard, Mapping[str, Any]]) -> float:
    from dataselect.pool.reading import read

    if known:
        return sum(found["samples"] for found in known.values()) / max(1, sum(shard.size for shard in known))
    typical = sorted(pool.shards, key=lambda shard: shard.size)[len(pool.shards) // 2]
    return sum(1 for _ in read(typical)) / max(1, typical.size)

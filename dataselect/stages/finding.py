"""Which pool a command means, and what the work directory remembers of it."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace

from dataselect.errors import DataselectError, UsageError, counted
from dataselect.manifests.model import Manifest
from dataselect.pool.model import Annotations, Pool
from dataselect.pool.sources import scan
from dataselect.pool.urls import child, redact
from dataselect.stages.catalog import Catalog
from dataselect.stages.options import Options, given, paths
from dataselect.work.directory import Work
from dataselect.work.memory import POOL, Memory


def find_pool(work: Work, sources: Sequence[str], manifests: Sequence[Manifest], options: Options) -> Pool:
    """The typed SOURCE; else a given manifest's; else the last one."""
    sources = sources or next((manifest.sources for manifest in manifests if manifest.sources), ())
    sources = sources or next((memory.pool["sources"] for memory in Memory.all(work)), ())
    if not sources:
        raise UsageError(f"No pool is remembered in {work.path}; give a SOURCE, such as 'shards/*.tar'.")
    return scan(sources, options.get("min_age") or 0, allow_missing=options.get("allow_missing", False))


def recall(work: Work, pool: Pool) -> Memory:
    """The pool's memory. A pool that was moved here brings that of its old place."""
    memory = Memory.of(work, pool.root)
    if not memory.records:
        sizes = _sizes(pool).items()
        for other in Memory.all(work):
            gone = os.path.isabs(other.pool["root"]) and not os.path.exists(other.pool["root"])
            if gone and other.pool["shards"].items() <= sizes:
                memory.records = other.records
                break
    return memory


def vanished(memory: Memory, pool: Pool) -> list[str]:
    """Shards that this same SOURCE matched last time and does not match now.

    Where a shell expands the glob, SOURCE is a list that loses a name along with its file.
    """
    before = set(memory.pool.get("sources", ()))
    gone = sorted(memory.pool.get("shards", {}).keys() - _sizes(pool).keys() - set(pool.pending))
    if before == set(pool.sources):
        return gone
    listed = before - set(pool.sources) if before & set(pool.sources) else set()
    places = {name: child(pool.root, name) for name in gone} if os.path.isabs(pool.root) else {}
    return [name for name, place in places.items() if place in listed and not os.path.exists(place)]


def refuse_vanished(memory: Memory, pool: Pool) -> None:
    if gone := vanished(memory, pool):
        others = f" and {counted(len(gone) - 1, 'other shard')}" if len(gone) > 1 else ""
        raise DataselectError(
            f"{gone[0]}{others} vanished from {pool.root} since the last run; "
            "restore what is missing, or go on without it with --allow-missing."
        )


def resolve_annotations(memory: Memory, options: Options) -> Annotations:
    """Typed label and metadata options, over the remembered ones. An empty value drops one."""
    metadata, names = options.get("metadata"), options.get("class_names")
    typed = given(
        label=options.get("label"),
        caption=options.get("caption"),
        on=options.get("on"),
        metadata=None if metadata is None else [_absolute(path) for path in paths(metadata) if path],
        class_names=names and _absolute(os.fspath(names)),
    )
    remembered = memory.pool.get("annotations", {})
    if "metadata" in typed:
        remembered = {**remembered, "on": None}
    chosen = {name: value for name, value in {**remembered, **typed}.items() if value}
    return Annotations(**{**chosen, "metadata": tuple(chosen.get("metadata", ()))})


def remember_pool(memory: Memory, pool: Pool, annotations: Annotations, catalog: Catalog) -> None:
    # A shard that is being rewritten is still expected.
    waiting = {name: size for name, size in memory.pool.get("shards", {}).items() if name in pool.pending}
    record = {
        "root": pool.root,
        "sources": pool.sources,
        "shards": waiting | _sizes(pool),
        "samples": len(catalog),
        "annotations": asdict(_without_secrets(annotations)),
        "results": [result.name for result in catalog.results],
    }
    if memory.pool.get("root", pool.root) != pool.root:
        for name, moved in memory.records.items():
            memory.write(name, moved)
    memory.write(POOL, record)


def _without_secrets(annotations: Annotations) -> Annotations:
    names = annotations.class_names and redact(annotations.class_names)
    return replace(annotations, metadata=tuple(map(redact, annotations.metadata)), class_names=names)


def _sizes(pool: Pool) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for shard in pool.shards:
        sizes[shard.name] = sizes.get(shard.name, 0) + shard.size
    return sizes


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))

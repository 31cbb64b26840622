"""What a run says about its pool, as facts for its summary and as sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from dataselect.errors import counted
from dataselect.pool.model import Pool
from dataselect.stages.indexing import Indexed


def pool_facts(pool: Pool, found: Indexed) -> dict[str, Any]:
    catalog = found.catalog
    return {
        "root": pool.root,
        "shards": len({entry.shard.name for entry in catalog.entries}),
        "samples": len(catalog),
        "labels": catalog.summary.get("label_source"),
        "captions": catalog.summary.get("caption_source"),
        "pending_shards": list(found.pending),
        "bad_shards": dict(found.bad),
        "rejected": catalog.summary.get("rejects", 0),
    }


def pool_in_words(pool: Pool, found: Indexed, last_time: Mapping[str, Any]) -> Iterator[str]:
    """`last_time` is the pool's record."""
    catalog = found.catalog
    about = "" if catalog.path else "about "
    shards = counted(len({entry.shard.name for entry in catalog.entries}), "shard")
    yield f"Pool: {about}{counted(len(catalog), 'sample')} in {shards} under {pool.root}."
    if catalog.path and (lost := last_time.get("samples", 0) - len(catalog)) > 0:
        yield f"That is {counted(lost, 'sample')} fewer than last time."
    yield from catalog.summary.get("notes", ())
    for names, what in ((pool.missing, "Missing"), (pool.ignored, "Not taken for shards")):
        if names:
            yield f"{what}: {counted(len(names), 'file')}, such as {names[0]}."
    if empty := catalog.summary.get("empty_shards"):
        yield f"Empty: {counted(empty, 'shard')}."
    if pending := found.pending:
        yield f"Pending, for the next run: {counted(len(pending), 'shard')}, such as {pending[0]}."

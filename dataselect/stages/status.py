"""`status`: what a work directory holds for each pool, and whether it is still current."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dataselect.errors import DataselectError
from dataselect.pool.sources import scan
from dataselect.progress import Progress
from dataselect.stages import finding
from dataselect.stages.catalog import Catalog
from dataselect.stages.extract import token_family
from dataselect.stages.indexing import describe_index, foresee_pool
from dataselect.stages.options import Outcome, PathLike
from dataselect.stages.run import command
from dataselect.work import inventory
from dataselect.work.directory import DONE, Work
from dataselect.work.files import read_json
from dataselect.work.memory import UNFINISHED, Memory
from dataselect.work.parts import stored_rejects
from dataselect.work.results import Result

Record = Mapping[str, Any]


@command
def status(*, work: PathLike | None = None, progress: Progress | None = None) -> Outcome:
    """Per remembered pool, the last one first: each stage's state, and the rejects. Writes nothing."""
    directory, disk = Work(work), Counter[str]()
    memories = Memory.all(directory)
    for folder in inventory.result_folders(directory):
        disk[folder.parent.name] += inventory.disk_used(folder)
    summary = {
        "command": "status",
        "path": str(directory.path),
        "pools": [_pool_status(directory, memory) for memory in memories],
        "disk": dict(disk.most_common()),
        "unused": sum(map(inventory.disk_used, inventory.unused(directory, memories))),
    }
    return Outcome(str(directory.path), summary)


def _pool_status(work: Work, memory: Memory) -> dict[str, Any]:
    facts: dict[str, Any] = {"root": memory.pool["root"], "sources": memory.pool["sources"]}
    try:
        pool = scan(memory.pool["sources"], allow_missing=True)
        catalog = foresee_pool(work, pool, finding.resolve_annotations(memory, {})).catalog
    except DataselectError as error:
        return {
            **facts,
            "problem": str(error),
            "stages": _Stages(work, memory, None).describe(),
            "rejects": [],
        }
    indexes = {shard: describe_index(pool.root, shard) for shard in pool.shards}
    read = [entry for entry in catalog.entries if work.has(indexes[entry.shard])]
    stages = _Stages(work, memory, catalog)
    unread = [
        {"shard": entry.shard.name, "key": key, "reason": reason}
        for entry in read
        for key, reason in work.summary(indexes[entry.shard])["rejects"]
    ]
    return {
        **facts,
        "shards": len({entry.shard.name for entry in read}),
        "samples": sum(entry.samples for entry in read),
        "unread": sorted({shard.name for shard, index in indexes.items() if not work.has(index)}),
        "pending": list(pool.pending),
        "vanished": finding.vanished(memory, pool),
        "stages": stages.describe(),
        "rejects": [*unread, *stages.rejects()],
    }


@dataclass(frozen=True)
class _Stages:
    work: Work
    memory: Memory
    catalog: Catalog | None  # as the pool is now; None if it cannot be looked at

    @property
    def _records(self) -> dict[str, Record]:
        """Each after those that it needs."""
        records = {name: record for name, record in sorted(self.memory.records.items()) if "result" in record}

        def depth(name: str) -> int:
            return 1 + max(map(depth, records.get(name, {}).get("needs", ())), default=0)

        return {name: records[name] for name in sorted(records, key=depth)}

    def describe(self) -> list[dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for name, record in self._records.items():
            stage = name.removesuffix(UNFINISHED)
            if name == stage and stage + UNFINISHED in self.memory.records:
                continue
            state, why = self._state(record) if name == stage else ("unfinished", self._shards_done(record))
            settings = record["settings"] or record["result"]["settings"]
            found[stage] = {"stage": stage, "state": state, "why": why, "settings": settings}
        return list(found.values())

    def _state(self, record: Record) -> tuple[str, str | None]:
        if why := self._outdated(record):
            return "stale", why
        if self._is_per_shard(record):
            lacking = self._shards_done(record)
            return ("partial", lacking) if lacking else ("done", None)
        if not self._has(record["results"][0]):
            return "stale", "it was deleted"
        if record["catalog"] and self.catalog and not self._is_current(record["catalog"]):
            return "stale", "the pool changed"
        return "done", None

    def _outdated(self, record: Record) -> str | None:
        """Which of the results that it was made from has been replaced."""
        for stage, name in record["needs"].items():
            later = self.memory.records.get(stage)
            if later and name.partition("/")[2] in record["result"]["inputs"].values():
                if later["results"][0] != name:
                    return f"{stage} was run with other settings"
                if why := self._outdated(later):
                    return why
        return None

    def _is_current(self, catalog_name: str) -> bool:
        """A copied or touched shard gives another catalog with the same contents."""
        assert self.catalog is not None
        if not self._has(catalog_name):
            return False
        then = read_json(self.work.path / catalog_name / DONE)["summary"]
        return all(then[part] == self.catalog.summary.get(part) for part in ("shards", "digests"))

    def _has(self, name: str) -> bool:
        return (self.work.path / name / DONE).exists()

    @staticmethod
    def _is_per_shard(record: Record) -> bool:
        return len(record["results"]) > 1 and record["catalog"] is not None

    def _shard_results(self, record: Record) -> list[str]:
        """A per-shard stage's results, one for each shard that the pool has now."""
        if self.catalog is None or self._is_current(record["catalog"]):
            return record["results"][1:]
        family = Result(**record["result"])
        return [family.of_shard(entry.digest).name for entry in self.catalog.entries]

    def _shards_done(self, record: Record) -> str | None:
        """None if all are. An empty shard has nothing to do."""
        if not self._is_per_shard(record):
            return None
        names = self._shard_results(record)
        if self.catalog:
            entries = self.catalog.entries
            sizes = [entry.images for entry in entries]
            sizes = sizes if any(sizes) else [entry.samples for entry in entries]
            names = [name for name, size in zip(names, sizes, strict=True) if size]
        done = sum(map(self._has, names))
        return f"{done:,} of {len(names):,} shards" if done < len(names) else None

    def rejects(self) -> Iterator[dict[str, str]]:
        """The samples that some stage could not use, each once."""
        assert self.catalog is not None
        per_stage = [self._shard_results(each) for each in self._records.values() if self._is_per_shard(each)]
        if extracted := self.memory.records.get("extract"):
            tokens = token_family(extracted["result"]["settings"])
            per_stage.append([tokens.of_shard(entry.digest).name for entry in self.catalog.entries])
        for entry, *names in zip(self.catalog.entries, *per_stage, strict=True):
            found = {key: why for name in names for key, why in stored_rejects(self.work.path / name).items()}
            yield from ({"shard": entry.shard.name, "key": key, "reason": why} for key, why in found.items())

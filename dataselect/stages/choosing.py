"""Manifests into a command (`--within`, `--exclude`) and out of it (`-o`)."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dataselect.errors import DataselectError, UsageError, counted
from dataselect.manifests.columns import Column
from dataselect.manifests.formats import (
    SHARD_SIZE,
    Export,
    check_columns,
    check_output,
    is_export,
    read_manifest,
    write_manifest,
)
from dataselect.manifests.model import COLUMNS, Manifest
from dataselect.manifests.places import local_path
from dataselect.stages.catalog import Selection
from dataselect.stages.options import GivenManifest, Outcome, PathLike
from dataselect.stages.run import Run
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch
from dataselect.work.space import check_space

NAMING = ("shard", "key", "uid", "label")  # the catalog's columns that a manifest has
MANIFEST = "manifest.parquet"


def load(manifest: GivenManifest | None) -> Manifest | None:
    return (
        manifest if manifest is None or isinstance(manifest, Manifest) else read_manifest(os.fspath(manifest))
    )


def check_destination(output: PathLike | None, run: Run | None = None) -> None:
    """Refuse a wrong `-o` before any long work: once at the start, and again when the pool is known."""
    if run and run.options.get("part") and not is_export(str(output)):
        raise UsageError("--part shares the writing of shards; give -o a folder, with / at its end.")
    if output is not None:
        check_output(os.fspath(output), run.pool.root if run else None)
        if run and run.catalog.path:
            check_columns(os.fspath(output), run.catalog.columns)
        # Parts would come upon each other's trial files.
        if run and not (
            local_path(os.fspath(output)) or run.options.get("dry_run") or run.options.get("part")
        ):
            from dataselect.manifests.staging import check_upload

            check_upload(os.fspath(output))


def find_rows(run: Run, manifest: Manifest, option: str) -> np.ndarray:
    """The catalog rows that a manifest names, in its order."""
    if run.catalog.path is None:  # a dry run, which only needs a size
        return np.arange(min(len(manifest), len(run.catalog)))
    found = run.catalog.match(manifest, run.pool.root)
    if found.unmatched:
        if option == "--keep":
            _refuse_pending(run, manifest)
        run.facts.setdefault("unmatched", {})[option] = found.unmatched
        run.progress.say(f"Not in the pool: {counted(found.unmatched, 'row')} of {option}.")
    return found.rows


def _refuse_pending(run: Run, kept: Manifest) -> None:
    """Tonight's manifest is tomorrow's `--keep`, so what it left out for one night would be lost for good."""
    if kept.has_keys and (pending := set(run.facts["pending_shards"])):
        for shard, key in zip(*kept.table.select(["shard", "key"]).to_pydict().values(), strict=True):
            if name := next(iter(pending & {shard, f"{shard}/{key}".removeprefix("./")}), None):
                raise DataselectError(
                    f"--keep has samples in {name}, which is being rewritten or is under --min-age; "
                    "run again once it has settled."
                )


@dataclass(frozen=True)
class Scope:
    """`--within` and `--exclude`. Load it before `open_run`, since `-` waits for another command."""

    within: Manifest | None = None
    exclude: Manifest | None = None

    @classmethod
    def load(cls, within: GivenManifest | None, exclude: GivenManifest | None) -> "Scope":
        if within == exclude == "-":
            raise UsageError("--within and --exclude cannot both read stdin; give one of them a file.")
        return cls(load(within), load(exclude))

    @property
    def manifests(self) -> list[Manifest]:
        return [manifest for manifest in (self.within, self.exclude) if manifest is not None]

    def candidates(self, run: Run, images: bool = True) -> Selection:
        """The samples in scope; unless `images` is off, only those that have one."""
        selection = run.catalog.with_images() if images else run.catalog.everything()
        if not len(selection):
            raise DataselectError(f"No sample in {run.pool.root} has an image; check SOURCE.")
        for manifest, option in ((self.within, "--within"), (self.exclude, "--exclude")):
            if manifest is not None:
                named = np.zeros(len(run.catalog), bool)
                named[find_rows(run, manifest, option)] = True
                selection = selection.only(named[selection.rows] == (option == "--within"))
                if not len(selection):
                    raise DataselectError(f"No sample is left after {option}; give it another manifest.")
        return selection


def make_manifest(
    run: Run, rows: np.ndarray, given: Mapping[str, Column], recipe: Mapping[str, Any]
) -> Manifest:
    """The manifest of some catalog rows, best first. `given` has their scores, and any column at hand."""
    columns = dict(given)
    if lacking := [name for name in NAMING if name in run.catalog.columns and name not in given]:
        columns |= zip(lacking, run.catalog.take(lacking, rows).columns, strict=True)
    names = [name for name in COLUMNS if name in columns]
    table = pa.Table.from_arrays([columns[name] for name in names], names)
    return Manifest(table, run.pool.root, run.pool.sources, recipe, run.catalog.marks)


def deliver(
    run: Run, manifest: Manifest, output: PathLike | None, shard_size: int = SHARD_SIZE, **summary: Any
) -> Outcome:
    """Write the manifest to `output`, or else into the work directory."""
    run.make()  # a dry run and a bad shard both stop here, even if there was nothing to make
    if output is None:
        return run.outcome(_store(run, manifest), manifest, kept=len(manifest), **summary)
    export = Export(shard_size, run.seed, run.pool.shards, run.catalog.path, run.progress)
    write = partial(_export, run) if is_export(os.fspath(output)) else write_manifest
    return run.outcome(write(manifest, os.fspath(output), export), manifest, kept=len(manifest), **summary)


def _export(run: Run, manifest: Manifest, place: str, export: Export) -> str | None:
    # Samples are taken to be of average size.
    size = sum(shard.size for shard in run.pool.shards) * len(manifest) // len(run.catalog)
    check_space(local_path(place) or run.work.path, size)
    if len(manifest) and (run.options.get("part") or run.options.get("ray")):
        from dataselect.stages.shared_export import export_shared

        check_space(run.work.path, size // run.part.count)
        return export_shared(run, manifest, place, export)
    return write_manifest(manifest, place, export)


def _store(run: Run, manifest: Manifest) -> str:
    def write(scratch: Scratch) -> dict[str, Any]:
        write_manifest(manifest, str(scratch.folder / MANIFEST))
        return {"kept": len(manifest)}

    rows = [digest(batch.serialize().to_pybytes()) for batch in manifest.table.to_batches()]
    inputs = {"rows": digest(rows), "recipe": digest([manifest.sources, manifest.recipe])}
    result = Result("manifest", 1, inputs={**inputs, "catalog": run.catalog.results[0].fingerprint})
    folder = run.work.build(result, write, run.progress)
    if run.memory:
        run.memory.write(f"{run.stage}.manifest", {"results": [result.name]})
    return str(folder / MANIFEST)

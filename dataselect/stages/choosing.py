"""Manifests into a command (`--within`, `--exclude`) and out of it (`-o`)."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataselect.errors import DataselectError, UsageError, counted
from dataselect.manifests.columns import from_numpy
from dataselect.manifests.formats import SHARD_SIZE, Export, check_output, read_manifest, write_manifest
from dataselect.manifests.model import COLUMNS, Manifest
from dataselect.stages.catalog import Selection
from dataselect.stages.options import GivenManifest, Outcome, PathLike
from dataselect.stages.run import Run
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

MANIFEST = "manifest.parquet"


def load(manifest: GivenManifest | None) -> Manifest | None:
    return (
        manifest if manifest is None or isinstance(manifest, Manifest) else read_manifest(os.fspath(manifest))
    )


def check_destination(output: PathLike | None, run: Run | None = None) -> None:
    """Refuse a wrong `-o` before any long work: once at the start, and again when the pool is known."""
    if output is not None:
        check_output(os.fspath(output), run.pool.root if run else None)


def find_rows(run: Run, manifest: Manifest, option: str) -> np.ndarray:
    """The catalog rows that a manifest names, in its order."""
    from dataselect.manifests.matching import match

    if run.catalog.path is None:  # a dry run, which only needs a size
        return np.arange(min(len(manifest), len(run.catalog)))
    found = match(manifest, run.catalog.table(["shard", "key", "uid"]), run.catalog.marks, run.pool.root)
    if found.unmatched:
        run.facts.setdefault("unmatched", {})[option] = found.unmatched
        run.progress.say(f"Not in the pool: {counted(found.unmatched, 'row')} of {option}.")
    return found.rows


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
    run: Run, rows: np.ndarray, scores: Mapping[str, np.ndarray], recipe: Mapping[str, Any]
) -> Manifest:
    """The manifest of some catalog rows, best first, with a value per row in each of `scores`."""
    known = run.catalog.table(["shard", "key", "uid", "label"]).take(from_numpy(rows))
    columns = {name: known[name] for name in known.column_names}
    columns |= {name: from_numpy(values) for name, values in scores.items()}
    names = [name for name in COLUMNS if name in columns]
    table = pa.Table.from_arrays([columns[name] for name in names], names)
    return Manifest(table, run.pool.root, run.pool.sources, recipe, run.catalog.marks)


def deliver(
    run: Run, manifest: Manifest, output: PathLike | None, shard_size: int = SHARD_SIZE, **summary: Any
) -> Outcome:
    """Write the manifest to `output`, or else into the work directory."""
    run.make()  # a dry run and a bad shard both stop here, even if there was nothing to make
    if output is not None:
        export = Export(shard_size, run.seed, run.pool.shards, run.catalog.path, run.progress)
        path = write_manifest(manifest, os.fspath(output), export)
    else:
        path = _store(run, manifest)
    return run.outcome(path, manifest, kept=len(manifest), **summary)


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

"""A second set of images beside the pool, such as a test set."""

from dataclasses import replace
from typing import Any

from dataselect.errors import DataselectError, UsageError
from dataselect.progress import Progress, Silent
from dataselect.stages.features import Features
from dataselect.stages.options import Source, paths
from dataselect.stages.run import Run


class _Wordless(Silent):
    """Shows tasks, but not what a run says about its pool."""

    def __init__(self, progress: Progress) -> None:
        self.task = progress.task  # type: ignore[assignment, method-assign]


def check_source(source: Source, option: str) -> None:
    """No SOURCE would mean the pool itself."""
    if not paths(source) or not all(paths(source)):
        raise UsageError(f"{option} needs a SOURCE, such as 'test/*.tar'.")


def open_beside(run: Run, source: Source, option: str, **annotations: Any) -> Run:
    """Whole or not at all: a part of a test set would give a wrong result without a sign."""
    quiet = replace(run, options={**run.options, "progress": _Wordless(run.progress)})
    side = quiet.beside(source, **annotations)
    if pending := side.facts["pending_shards"]:
        raise DataselectError(f"In {option}: {pending[0]} is still being written; try again later.")
    if not len(side.catalog.with_images()):
        raise DataselectError(f"No sample in {side.pool.root} has an image; check {option}.")
    return replace(side, options={**side.options, "progress": run.progress})


def results_of(*features: Features) -> list[str]:
    """All that `clean` must spare for these features to be read again."""
    stores = [each.store for each in features]
    shards = [store.result(entry) for store in stores for entry in store.run.catalog.entries]
    catalogs = [result for store in stores for result in store.run.catalog.results]
    return list(dict.fromkeys(result.name for result in (*shards, *catalogs)))

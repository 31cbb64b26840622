"""`report`: one HTML page on what a manifest keeps, and how that differs from chance."""

import os
import sys
from typing import Any, Unpack

import numpy as np

from dataselect.errors import DataselectError, UsageError, counted
from dataselect.manifests.formats import check_writable, piped_path, read_manifest
from dataselect.manifests.model import Manifest
from dataselect.manifests.places import ending, explained, local_path, publishing
from dataselect.pool.urls import is_remote, redact, split_name
from dataselect.reporting.content import Content
from dataselect.reporting.page import render
from dataselect.reporting.settings import TEST_IMAGES
from dataselect.stages import report_samples
from dataselect.stages.choosing import Scope
from dataselect.stages.options import GivenManifest, Options, Outcome, PathLike, Source
from dataselect.stages.report_concepts import PoolConcepts
from dataselect.stages.report_duplicates import add_duplicates
from dataselect.stages.report_evaluation import add_evaluation
from dataselect.stages.report_gallery import Gallery
from dataselect.stages.report_subset import Subset
from dataselect.stages.run import Run, command, open_run
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

PAGE = "report.html"
CONCEPTS = "Concepts and the SAE"


@command
def report(
    manifest: GivenManifest,
    output: PathLike | None = None,
    *,
    source: Source = (),
    concepts: bool = True,
    test_images: int | None = None,
    within: GivenManifest | None = None,
    exclude: GivenManifest | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Write a manifest's page, to `output` or else into the work directory, making the concepts it lacks.

    The manifest is compared with its whole pool, or with what `within` and `exclude` leave of it.
    """
    output = None if output is None else os.fspath(output)
    _check_output(output)
    if test_images is not None and test_images < 1:
        raise UsageError(f"--test-images must be 1 or more, not {test_images}.")
    if [manifest, within, exclude].count("-") > 1:
        raise UsageError("Only one manifest's path can come from stdin; give the others as files.")
    (name, loaded), scope = _load(manifest), Scope.load(within, exclude)
    with open_run("report", source, options, [loaded, *scope.manifests]) as run:
        subset = Subset.find(run, loaded, scope)
        described = PoolConcepts.describe(subset) if concepts and subset.has_images else None
        described.make() if described else run.make()
        content = _gather(name, subset, described, test_images or TEST_IMAGES)
        return run.outcome(_publish(run, render(content), output), **_summary(content))


def _check_output(output: str | None) -> None:
    if output is None or output == "-":
        return
    if ending(output) not in (".html", ".htm"):
        raise UsageError(f"-o {redact(output)} names no web page; end it in .html.")
    with explained("write", output):
        if local := local_path(output):
            check_writable(local, output)


def _load(manifest: GivenManifest) -> tuple[str, Manifest]:
    """A name for the page's title, and the manifest."""
    if isinstance(manifest, Manifest):
        return "Subset", manifest
    path = piped_path(os.fspath(manifest))
    return split_name(redact(path))[1], read_manifest(path)


def _gather(name: str, subset: Subset, concepts: PoolConcepts | None, test_images: int) -> Content:
    run, gallery = subset.run, Gallery(subset.run)
    compared = concepts.usable if concepts else subset.candidates
    kept = subset.mask(compared)
    run.report_rejects(len(subset.candidates) - len(compared))
    if not kept.any():
        raise DataselectError(
            "None of the manifest's samples is among the usable ones that it is compared with; "
            "check --within and --exclude, and the rejects in `dataselect status`."
        )
    # A page gets passed around, and the rest of a local path names its author.
    pool = run.pool.root if is_remote(run.pool.root) else split_name(run.pool.root)[1]
    content = Content(name, pool, int(kept.sum()), len(compared), subset.manifest.recipe, subset.has_images)
    content.remarks += _remarks(subset, kept)
    if concepts:
        concepts.add_to(content, kept, gallery)
    else:
        content.absent[CONCEPTS] = "Left out on request." if subset.has_images else "The pool has no images."
    store = concepts.encoded.store if concepts else None
    report_samples.add_picks(content, subset, gallery)
    report_samples.add_ranking(content, subset, store, gallery)
    report_samples.add_lowest_scores(content, subset, gallery)
    add_duplicates(content, subset, gallery)
    report_samples.add_retention(content, compared, kept)
    report_samples.add_rejects(content, run, store)
    gallery.develop()
    add_evaluation(content, subset, concepts, test_images)
    return content


def _remarks(subset: Subset, kept: np.ndarray) -> list[str]:
    """On the manifest's rows that the page leaves out."""
    counts = {
        "Not in the pool": subset.unmatched,
        "Unusable, or outside --within or in --exclude": len(subset.rows) - int(kept.sum()),
    }
    return [f"{why}: {counted(count, 'row')} of the manifest." for why, count in counts.items() if count]


def _publish(run: Run, page: bytes, output: str | None) -> str:
    if output == "-":
        sys.stdout.buffer.write(page)
        return output
    if output is not None:
        with explained("write", output), publishing(output) as temporary:
            temporary.write_bytes(page)
        return str(local_path(output) or redact(output))

    def write(scratch: Scratch) -> dict[str, Any]:
        with scratch.file(PAGE) as path:
            path.write_bytes(page)
        return {}

    result = Result("report", 1, inputs={"page": digest(page)})
    folder = run.work.build(result, write, run.progress)
    if run.memory:  # so that `clean` spares it
        run.memory.write("report.page", {"results": [result.name]})
    return str(folder / PAGE)


def _summary(content: Content) -> dict[str, Any]:
    summary: dict[str, Any] = {"kept": content.kept, "candidates": content.candidates}
    if support := content.support:
        summary |= {
            "effective_number": vars(support.effective_number),
            "prevalence_ratio": vars(support.prevalence_ratio),
            "lost_concepts": vars(support.lost),
            "concepts": {kind: int(mask.sum()) for kind, mask in support.kinds.items()},
        }
    if content.evidence and content.evidence.by_kind:
        summary["accuracy_by_concept"] = [vars(row) for row in content.evidence.by_kind]
    if content.fidelity:
        summary["fidelity"] = vars(content.fidelity)
    return {**summary, "absent": content.absent}

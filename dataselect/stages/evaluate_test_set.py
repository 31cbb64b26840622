"""The test set of `evaluate`: where its labels come from, and which of the pool's classes they mean."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, counted
from dataselect.evaluation.classes import Class, match_classes
from dataselect.manifests.columns import to_numpy
from dataselect.pool.class_names import read_class_names
from dataselect.pool.model import Annotations
from dataselect.stages.beside import open_beside
from dataselect.stages.catalog import Catalog, Selection
from dataselect.stages.mimic_inputs import having
from dataselect.stages.options import Source
from dataselect.stages.run import Run

TARGETS = {"classify": "label", "retrieve": "caption"}


@dataclass(frozen=True)
class TestRequest:
    source: Source
    field: str | None  # of the labels or captions
    metadata: tuple[str, ...]
    group: tuple[str, ...]


@dataclass(frozen=True)
class TestSet:
    run: Run
    samples: Selection
    labels: np.ndarray | None  # per sample, among the pool's classes
    notes: list[str]


def classes_of(samples: Selection) -> tuple[list[Class], np.ndarray]:
    """The classes in the order of their labels, and each sample's place among them."""
    table = samples.table(["label", "label_name"])
    distinct = table.group_by(table.column_names).aggregate([]).sort_by("label")
    places = to_numpy(pc.index_in(table["label"], distinct["label"].combine_chunks()))
    return [Class(row["label"], row.get("label_name")) for row in distinct.to_pylist()], places


def group_names(samples: Selection, columns: Sequence[str]) -> pa.ChunkedArray | None:
    """Each sample's values in the columns as one text, null where one lacks. None without the columns."""
    names = [_column(samples.catalog, column) for column in columns]
    if not names or None in names:
        return None
    table = samples.table([name for name in names if name])
    try:
        texts = [table[name].cast(pa.string()) for name in names]
    except pa.ArrowException:
        raise DataselectError(f"--group {','.join(columns)} must hold one plain value per sample.") from None
    return pc.binary_join_element_wise(*texts, ", ")


def _column(catalog: Catalog, name: str) -> str | None:
    spellings = {column.lower(): column for column in catalog.columns}
    wanted = ("label_name", "label") if name.lower() == "label" else (name.lower(),)
    return next((spellings[each] for each in wanted if each in spellings), None)


def find_test_set(
    run: Run, pool: Annotations, request: TestRequest, task: str, classes: Sequence[Class]
) -> TestSet:
    """By the first way of reading it that gives what the task and the groups need."""
    failures = []
    for annotations in _readings(run, pool, request, TARGETS[task]):
        side = open_beside(run, request.source, "--test", **annotations)
        if side.catalog.path is None or run.catalog.path is None:  # a dry run
            images = side.catalog.with_images()
            return TestSet(side, images, np.zeros(len(images), np.int32), [])
        try:
            found = _labelled(side, pool, classes) if task == "classify" else _captioned(side)
            _check_groups(found.samples, request.group)
            return found
        except DataselectError as failure:
            failures.append(failure)
    raise failures[-1]


def _readings(run: Run, pool: Annotations, request: TestRequest, role: str) -> Iterator[dict[str, Any]]:
    """The test set's own fields come before the pool's table, and the pool's field before the usual ones."""
    typed: dict[str, Any] = {"metadata": request.metadata, "on": pool.on} if request.metadata else {}
    plain = open_beside(run, request.source, "--test", **typed)
    tables = [(typed, plain)]
    if pool.metadata and not request.metadata and _keys_differ(run.catalog, plain.catalog, pool.on):
        shared = {"metadata": pool.metadata, "on": pool.on}
        with suppress(DataselectError):  # the table may be about the pool alone
            tables.append((shared, open_beside(run, request.source, "--test", **shared)))
    field = request.field or getattr(pool, role)
    named = [{**table, role: field} for table, side in tables if field and _column(side.catalog, field)]
    if request.field:
        yield from named or [{**typed, role: field}]
    else:
        yield from (*named, *(table for table, _ in tables))


def _keys_differ(pool: Catalog, test: Catalog, on: str | None) -> bool:
    """Where both number their samples from 0, the pool's table would give test images others' labels."""
    if pool.path is None or test.path is None:
        return False
    column = on if on and _column(pool, on) and _column(test, on) else "key"
    ours, theirs = (
        each.table([_column(each, column) or column]).column(0).cast(pa.string()) for each in (pool, test)
    )
    return not pc.any(pc.is_in(ours, theirs)).as_py()


def _having(side: Run, role: str) -> tuple[Selection, list[str]]:
    images = side.catalog.with_images()
    if not len(samples := having(images, role)):
        raise DataselectError(
            f"The test set has no {role}s; name their field with --test-field, or join --test-metadata."
        )
    source = side.catalog.summary[f"{role}_source"]
    notes = [f"Test set: {counted(len(images), 'image')} under {side.pool.root}, {role}s from {source}."]
    if lacking := len(images) - len(samples):
        notes.append(f"Not scored: {counted(lacking, 'test image')} without a {role}.")
    return samples, notes


def _captioned(side: Run) -> TestSet:
    samples, notes = _having(side, "caption")
    return TestSet(side, samples, None, notes)


def _labelled(side: Run, pool: Annotations, classes: Sequence[Class]) -> TestSet:
    samples, notes = _having(side, "label")
    own, places = classes_of(samples)
    if pool.class_names:
        names = read_class_names(pool.class_names)
        own = [_named(each, names) for each in own]
    matches = np.array(match_classes(classes, own, renamed=bool(pool.class_names)), np.int32)
    labels = matches[places]
    if (labels < 0).all():
        raise DataselectError(
            f"No class of the test set ({_some(own)}) is one of the pool's ({_some(classes)}); "
            "name numbered classes with --class-names, or choose another --test-field."
        )
    if unknown := [each for each, match in zip(own, matches, strict=True) if match < 0]:
        images, kinds = (
            counted(int((labels < 0).sum()), "test image"),
            counted(len(unknown), "class", "classes"),
        )
        notes.append(f"Not scored: {images} of {kinds} that the pool lacks ({_some(unknown)}).")
    if untested := [classes[place] for place in np.setdiff1d(np.arange(len(classes)), matches)]:
        notes.append(f"The test set lacks {len(untested):,} of the pool's classes ({_some(untested)}).")
    return TestSet(side, samples.only(labels >= 0), labels[labels >= 0], notes)


def _named(each: Class, names: dict[str, str]) -> Class:
    """By the pool's `--class-names`, unless a number has a name of its own."""
    if isinstance(each.label, int) and each.name is not None:
        return each
    text = str(each.label)
    return Class(each.label, names.get(text.lstrip("0") or "0" if text.isdecimal() else text, each.name))


def _some(classes: Sequence[Class]) -> str:
    return ", ".join([*map(str, classes[:3]), *(["…"] if len(classes) > 3 else [])])


def _check_groups(samples: Selection, columns: Sequence[str]) -> None:
    names = group_names(samples, columns)
    if columns and (names is None or names.null_count == len(names)):
        known = ", ".join(name for name in samples.catalog.columns if name not in ("has_image", "label_name"))
        raise DataselectError(
            f"The test set has no values for --group {','.join(columns)}; "
            f"use one of its fields ({known}), or join --test-metadata."
        )

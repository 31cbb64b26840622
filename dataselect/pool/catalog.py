"""The catalog: one table of the whole pool, with a row per sample and a column per small field."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import DataselectError, counted
from dataselect.pool import columns, labels
from dataselect.pool.class_names import read_class_names
from dataselect.pool.fields import FOLDER, Batch, Fields, Layout
from dataselect.pool.joins import join_all
from dataselect.pool.model import (
    CAPTION_FIELDS,
    LABEL_FIELDS,
    OWN_COLUMNS,
    Annotations,
    CatalogSummary,
    Shard,
)
from dataselect.pool.parquet import PATH_FIELD
from dataselect.pool.urls import redact
from dataselect.work.files import temporary_folder

__all__ = ["Annotations", "CatalogSummary", "write_catalog"]

DIGESTED = ("label", "label_name", "caption")


def write_catalog(
    indexes: Sequence[tuple[Shard, Path]], annotations: Annotations, path: Path
) -> CatalogSummary:
    """One row per row of the indexes, in their order."""
    fields = Fields(indexes)
    with temporary_folder(path.parent) as scratch:
        fields.joins = join_all(annotations.metadata, annotations.on, fields.text, scratch)
        plan = _Plan(fields, annotations)
        tally = _Tally(plan.schema)
        with pq.ParquetWriter(path, plan.schema, **_for_fast_reading(plan.schema)) as writer:
            for layout, batch in fields.batches():
                rows = plan.rows(layout, batch)
                writer.write_batch(rows)
                tally.add(rows)
    return CatalogSummary(
        samples=sum(fields.counts),
        counts=tuple(fields.counts),
        label_source=plan.label.describe(),
        caption_source=plan.caption.describe(),
        class_names=plan.namer.in_order() if plan.namer and plan.label_type == pa.int64() else None,
        digests=tally.digests(),
        notes=(*(note for join in fields.joins for note in join.notes), *_notes(plan, tally)),
    )


def _for_fast_reading(schema: pa.Schema) -> dict[str, Any]:
    """Keys, uids and captions do not repeat, and hashes do not compress. No reader skips by statistics."""
    return {
        "use_dictionary": [name for name in schema.names if name not in ("key", "uid", "caption")],
        "compression": {name: "none" if name == "uid" else "lz4" for name in schema.names},
        "write_statistics": False,
    }


class _Role:
    """Which field holds the labels, or the captions, in each layout of index."""

    def __init__(self, fields: Fields, option: str, chosen: str | None, usual: Sequence[str]) -> None:
        self._spellings = fields.spellings() | {FOLDER: "subfolders", "shard": "shard"}
        self._joined = fields.joined_types()
        if chosen is not None and chosen.strip().lower() not in self._spellings:
            names = sorted(name for name in fields.spellings().values() if name not in (FOLDER, "has_image"))
            raise DataselectError(
                f"{option} {chosen} names no field: the samples have {columns.listed(names)}."
            )
        self._names = usual if chosen is None else [chosen.strip().lower()]
        self.sources = {layout: source for layout in fields.layouts if (source := self._find(layout))}

    def _find(self, layout: Layout) -> tuple[str, pa.DataType] | None:
        """A joined table outranks the shards."""
        for types in (self._joined, layout.types() | {"shard": pa.string()}):
            for name in self._names:
                if types.get(name, pa.null()) != pa.null():
                    return name, types[name]
        return None

    def column(self, layout: Layout, batch: Batch) -> pa.Array:
        return batch[self.sources[layout][0]] if layout in self.sources else pa.nulls(len(batch["key"]))

    def own_names(self, layout: Layout) -> tuple[str, ...] | None:
        name = self.sources.get(layout, ("",))[0]
        return None if name in self._joined else dict(layout.class_names).get(name)

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.sources.values()))

    def describe(self) -> str | None:
        return " and ".join(self._spellings[name] for name in self.names()) or None


class _Plan:
    """The catalog's columns, and how a batch of fields becomes rows."""

    def __init__(self, fields: Fields, annotations: Annotations) -> None:
        self.caption = _Role(fields, "--caption", annotations.caption, CAPTION_FIELDS)
        # A lone `images/` folder with captions is a place to keep them, and no class.
        usual = LABEL_FIELDS if self.caption.sources and fields.is_one_folder() else (*LABEL_FIELDS, FOLDER)
        self.label = _Role(fields, "--label", annotations.label, usual)
        self.label_type = self._label_type(fields, annotations.label)
        own_names = [names for layout in fields.layouts if (names := self.label.own_names(layout))]
        self._merged = labels.merged_names(own_names) if own_names else ()
        self.namer = self._namer(annotations.class_names)
        types = fields.types()
        leading = self._leading(types)
        self._others = self._other_fields(fields, leading)
        self.schema = pa.schema(leading | {name: types[field] for name, field in self._others.items()})

    def _label_type(self, fields: Fields, chosen: str | None) -> pa.DataType | None:
        kind = columns.common_type(kind for _, kind in self.label.sources.values())
        if kind == pa.float64():
            batches = fields.batches(self.label.names())
            if all(labels.are_whole(self.label.column(*batch).cast(kind)) for batch in batches):
                return pa.int64()
            if chosen:
                raise DataselectError(f"--label {chosen} holds fractions, not classes: name another field.")
            self.label.sources = {}
        if not self.label.sources:
            return None
        return pa.int64() if kind in (pa.int64(), pa.bool_()) else pa.string()

    def _namer(self, file: str | None) -> labels.Namer | None:
        if file and self.label_type is None:
            raise DataselectError(
                "--class-names was given, but no labels were found: name them with --label."
            )
        if file:
            return labels.Namer(read_class_names(file), redact(file))
        if self._merged or self.label_type == pa.string():
            return labels.Namer({str(label): name for label, name in enumerate(self._merged)}, None)
        return None

    def _leading(self, types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        optional = {
            "uid": pa.string() if "uid" in types else None,
            "label": self.label_type,
            "label_name": pa.string() if self.namer else None,
            "caption": pa.string() if self.caption.sources else None,
            "width": types.get("width"),
            "height": types.get("height"),
        }
        required = {"shard": pa.string(), "key": pa.string(), "has_image": pa.bool_()}
        return required | {name: kind for name, kind in optional.items() if kind is not None}

    def _other_fields(self, fields: Fields, leading: Mapping[str, pa.DataType]) -> dict[str, str]:
        """Each further column and its field. A field whose name now means something else is `meta_NAME`."""
        spellings = fields.spellings()
        captions = self.caption.names()
        copies = {FOLDER, *OWN_COLUMNS, "uid", "width", "height"}
        copies |= {"label"} & set(self.label.names()) | {"caption"} & set(captions)
        copies |= {"txt", "caption"} if captions == ["txt"] else set()
        return {
            f"meta_{name}" if name in (*leading, "label") else spellings[name]: name
            for name in fields.types()
            if name not in copies
        }

    def rows(self, layout: Layout, batch: Batch) -> pa.RecordBatch:
        made = {name: batch[field] for name, field in self._others.items()}
        if self.label_type is not None:
            made["label"] = self._labels(layout, batch)
        if self.namer:
            made["label_name"] = self.namer(made["label"])
        if self.caption.sources:
            made["caption"] = columns.blank_to_null(self.caption.column(layout, batch).cast(pa.string()))
        arrays = [columns.convert(made.get(f.name, batch.get(f.name)), f.type) for f in self.schema]
        return pa.record_batch(arrays, schema=self.schema)

    def _labels(self, layout: Layout, batch: Batch) -> pa.Array:
        column = labels.as_labels(self.label.column(layout, batch), self.label_type)
        own = self.label.own_names(layout)
        return labels.renumbered(column, own, self._merged) if own and column.type == pa.int64() else column


class _Tally:
    """Counts and digests, which do not depend on how the rows were cut into batches."""

    def __init__(self, schema: pa.Schema) -> None:
        names = [name for name in DIGESTED if name in schema.names]
        self.rows = self.with_image = 0
        self.has_paths = PATH_FIELD in schema.names
        self.nulls = dict.fromkeys(names, 0)
        self.classes: set[int | str] = set()
        self._hashes = {name: columns.Digest() for name in names}

    def add(self, rows: pa.RecordBatch) -> None:
        self.rows += len(rows)
        self.with_image += rows["has_image"].true_count
        if "label" in self.nulls:
            self.classes.update(rows["label"].unique().drop_null().to_pylist())
        for name, digest in self._hashes.items():
            self.nulls[name] += rows[name].null_count
            digest.add(rows[name])

    def digests(self) -> dict[str, str]:
        return {name: digest.hexdigest() for name, digest in self._hashes.items()}


def _notes(plan: _Plan, tally: _Tally) -> Iterator[str]:
    if plan.label_type is not None:
        classes = counted(len(tally.classes), "class", "classes")
        yield f"Labels come from {plan.label.describe()}: {classes}{_lacking(tally.nulls['label'])}."
        yield from labels.remarks(tally.classes)
    if plan.namer and (example := plan.namer.example()):
        yield example
    if plan.caption.sources:
        yield f"Captions come from {plan.caption.describe()}{_lacking(tally.nulls['caption'])}."
    if plan.label_type is None and not plan.caption.sources:
        yield "No labels or captions were found."
    if tally.has_paths and not tally.with_image:
        yield (
            "The rows hold only a path to each image: give the images' folder as SOURCE, "
            "or embed their bytes with `datasets.table.embed_table_storage`."
        )
    if 0 < tally.with_image < tally.rows:
        yield f"No image was found for {counted(tally.rows - tally.with_image, 'sample')}."


def _lacking(count: int) -> str:
    return f"; {counted(count, 'sample has', 'samples have')} none" if count else ""

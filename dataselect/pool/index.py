"""One pass over a shard, for all that is later asked of it without the images."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.pool import columns, parquet, reading
from dataselect.pool.imageless import index_columns
from dataselect.pool.model import (
    LABEL_FIELDS,
    OWN_COLUMNS,
    TEXT_FIELDS,
    Rejected,
    Sample,
    Shard,
)
from dataselect.pool.remote import reading as blaming_the_file

METADATA_KEY = b"dataselect.index"
MAX_JSON_BYTES = 16 << 20
MAX_FIELDS = 256  # JSON objects keyed by ids would give each sample columns of its own
ALWAYS_KEPT = (*TEXT_FIELDS, "width", "height")


@dataclass(frozen=True)
class ShardIndex:
    table: pa.Table  # key, has_image and the small fields
    digest: str  # of keys and images; where a shard has no image, of its texts and vectors instead
    rejects: list[tuple[str, str]]  # key and reason
    class_names: Mapping[str, tuple[str, ...]]  # by column


def index_shard(shard: Shard) -> ShardIndex:
    if shard.kind != "parquet":
        return _index_samples(shard, {})
    with reading.guarded(shard), parquet.open_parquet(shard.url) as file, blaming_the_file():
        schema = file.schema_arrow
        if parquet.image_column(schema) is None:
            return ShardIndex(*index_columns(file), parquet.class_names(schema))
    return _index_samples(shard, parquet.class_names(schema))


def _index_samples(shard: Shard, class_names: Mapping[str, tuple[str, ...]]) -> ShardIndex:
    rows = _Rows()
    rejects = []
    for sample in reading.read_all(shard):
        if isinstance(sample, Rejected):
            rejects.append((sample.key, sample.reason))
        else:
            rows.add(sample)
    table = _with_sidecar(rows.table(), shard) if shard.kind == "tar" and shard.files else rows.table()
    return ShardIndex(table, rows.digest(), rejects, class_names)


def write_index(index: ShardIndex, path: Path) -> None:
    details = {"digest": index.digest, "rejects": index.rejects, "class_names": dict(index.class_names)}
    table = index.table.replace_schema_metadata({METADATA_KEY: json.dumps(details)})
    pq.write_table(table, path, compression="zstd", write_statistics=False)


def read_index(path: Path) -> ShardIndex:
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    details = json.loads(table.schema.metadata[METADATA_KEY])
    rejects = [(key, reason) for key, reason in details["rejects"]]
    return ShardIndex(table.replace_schema_metadata(), details["digest"], rejects, names_in(table.schema))


def names_in(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """The class names in an index file's schema."""
    stored = json.loads(schema.metadata[METADATA_KEY])["class_names"]
    return {column: tuple(names) for column, names in stored.items()}


class _Rows:
    def __init__(self) -> None:
        self._keys: list[str] = []
        self._has_image: list[bool] = []
        self._fields: dict[str, list[Any]] = {}
        self._spellings: dict[str, str] = {}  # SQL does not tell Width from width
        self._images = hashlib.sha256()
        self._contents = hashlib.sha256()

    def add(self, sample: Sample) -> None:
        fields = self._respelled(_small_fields(sample))
        _hash(self._images, sample.key.encode(), sample.image or b"")
        if sample.image is None:
            _hash(self._contents, sample.key.encode(), *_contents(sample))
        else:
            self._add_dimensions(fields, sample.image)
        row = len(self._keys)
        for name, value in fields.items():
            if name in self._fields or len(self._fields) < MAX_FIELDS or name.lower() in ALWAYS_KEPT:
                values = self._fields.setdefault(name, [])
                values.extend([None] * (row - len(values)) + [value])
        self._keys.append(sample.key)
        self._has_image.append(sample.image is not None)

    def digest(self) -> str:
        return (self._images if any(self._has_image) else self._contents).hexdigest()[:32]

    def table(self) -> pa.Table:
        table = {"key": pa.array(self._keys, pa.string()), "has_image": pa.array(self._has_image, pa.bool_())}
        for name, values in self._fields.items():
            values.extend([None] * (len(self._keys) - len(values)))
            if name.lower() != "key" or values != self._keys:
                table[columns.column_name(name)] = columns.from_values(values)
        return pa.table(table)

    def _respelled(self, fields: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        usable = ((name, value) for name, value in fields if name and name.isprintable())
        return {self._spellings.setdefault(name.lower(), name): value for name, value in usable}

    def _add_dimensions(self, fields: dict[str, Any], image: bytes) -> None:
        from dataselect.pool.images import dimensions  # reading an index needs no PIL

        names = [self._spellings.setdefault(name, name) for name in ("width", "height")]
        if not all(isinstance(fields.get(name), int | float) for name in names):
            fields.update(zip(names, dimensions(image) or (None, None), strict=True))


def _hash(digest: Any, *pieces: bytes) -> None:
    for piece in pieces:
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)


def _contents(sample: Sample) -> Iterator[bytes]:
    """What a model may read of a sample without an image."""
    for name, value in sample.fields.items():
        if name.lower() not in LABEL_FIELDS and not isinstance(value, int | float | None):
            yield value.tobytes() if hasattr(value, "dtype") else repr(value).encode()


def _small_fields(sample: Sample) -> Iterator[tuple[str, Any]]:
    """Later ones win, so `0001.txt` outranks a `txt` inside `0001.json`."""
    for name, value in (*_json_object(sample.fields.get("json")).items(), *sample.fields.items()):
        if isinstance(value, bytes):
            if name in TEXT_FIELDS:
                yield name, _plain_value(name, value)
        elif (small := columns.small_value(name, value)) is not None or value is None:
            yield name, small


def _plain_value(name: str, data: bytes) -> str | int | None:
    text = data.decode("utf-8-sig", errors="replace").strip()
    is_number = name in LABEL_FIELDS and len(text) < 19 and text.removeprefix("-").isdecimal()
    return int(text) if is_number else text or None


def _json_object(data: Any) -> dict[str, Any]:
    """A sample whose JSON is broken keeps its image, and has none of those fields."""
    if not isinstance(data, bytes) or len(data) > MAX_JSON_BYTES:
        return data if isinstance(data, dict) else {}
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _with_sidecar(table: pa.Table, shard: Shard) -> pa.Table:
    """Add the columns that only the Parquet file beside a tar has. Its other rows are failed downloads."""
    known = {name.lower() for name in (*table.column_names, *OWN_COLUMNS, *parquet.KEY_COLUMNS)}
    with reading.guarded(shard), parquet.open_parquet(reading.sidecar_url(shard)) as file, blaming_the_file():
        key_column, keys = parquet.row_keys(file)
        plain = {f.name.lower(): f.name for f in file.schema_arrow if columns.plain_type(f.type) is not None}
        names = [name for lowered, name in plain.items() if lowered not in known]
        if key_column is None or not names or parquet.is_manifest(file.schema_arrow):
            return table
        extra = file.read(names, use_threads=False)
    rows = pc.index_in(table["key"], keys.combine_chunks())
    for name, column in columns.plain_columns(extra).items():
        table = table.append_column(name, column.take(rows))
    return table

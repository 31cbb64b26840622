"""Parquet shards: Hugging Face's, img2dataset's, and tables of text or vectors without images."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.pool import storage
from dataselect.pool.columns import plain_type
from dataselect.pool.model import (
    IMAGE_FIELDS,
    MAX_CAPTION_BYTES,
    MAX_MEMBER_BYTES,
    Rejected,
    Sample,
    Shard,
    over_limit,
)
from dataselect.pool.remote import Unreadable, reading
from dataselect.pool.urls import is_remote

KEY_COLUMNS = ("__key__", "key")
IMAGE_COLUMNS = ("image", "img", *IMAGE_FIELDS, "image_bytes", "image_data", "bytes")
PATH_FIELD = "image_path"  # the file name that Hugging Face keeps beside the bytes
BATCH_BYTES = 8 << 20
SIGNATURES = {b"\x89PNG": "png", b"RIFF": "webp"}


@contextmanager
def open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    with reading():
        # Arrow reads a local file without the GIL.
        source = storage.open_file(url) if is_remote(url) else pa.OSFile(url)
    with source:
        with reading():
            # With a buffer, a row group is read page by page and never whole.
            file = pq.ParquetFile(
                source, buffer_size=4 << 20, pre_buffer=False, page_checksum_verification=True
            )
        yield file


def is_manifest(schema: pa.Schema) -> bool:
    return bool(schema.names[:2] == ["shard", "key"])


def rows_per_batch(details: pq.RowGroupMetaData, most_bytes: int, most_rows: int) -> int:
    return int(min(max(most_bytes * details.num_rows // max(details.total_byte_size, 1), 1), most_rows))


def check_sizes(file: pq.ParquetFile) -> None:
    """A value is unpacked with its whole page, so refuse a column that is huge even on average."""
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            size = column.total_uncompressed_size
            if size > MAX_MEMBER_BYTES and (
                reason := over_limit(column.path_in_schema, size // group.num_rows)
            ):
                raise Unreadable(f"on average {reason}")


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_image_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and any(part.name == "bytes" and is_binary(part.type) for part in kind)


def is_vector(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and pa.types.is_floating(kind.value_type)


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """What Hugging Face `datasets` says about each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    features = _features(schema).items()
    return {name: tuple(map(str, feature["names"])) for name, feature in features if feature.get("names")}


def image_column(schema: pa.Schema) -> str | None:
    """One with a usual name, else the first that is shaped like an image and not declared something else."""
    possible = [field for field in schema if is_binary(field.type) or _is_image_struct(field.type)]
    by_name = {field.name.lower(): field.name for field in possible}
    features = _features(schema)
    usual = [by_name[name] for name in IMAGE_COLUMNS if name in by_name]
    shaped = [
        field.name
        for field in possible
        if (_is_image_struct(field.type) or field.name.lower().endswith(("image", "img", "photo")))
        and features.get(field.name, {}).get("_type", "Image") in ("Image", "Value")
    ]
    return next(iter(usual + shaped), None)


def row_keys(file: pq.ParquetFile) -> tuple[str | None, pa.ChunkedArray]:
    """The key column and its values if they tell the rows apart, else the rows' numbers from 0."""
    schema = file.schema_arrow
    for name in KEY_COLUMNS:
        if name in schema.names and plain_type(schema.field(name).type) is not None:
            keys = file.read([name], use_threads=False)[name].cast(pa.string())
            if len(keys.filter(pc.not_equal(keys, "")).unique()) == len(keys):
                return name, keys
    return None, pa.chunked_array([pa.arange(0, file.metadata.num_rows).cast(pa.string())])


def read_parquet(shard: Shard, keys: Collection[str] | None) -> Iterator[Sample | Rejected]:
    with open_parquet(shard.url) as file, reading():
        check_sizes(file)
        key_column, names = row_keys(file)
        image = image_column(file.schema_arrow)
        columns = [name for name in file.schema_arrow.names if name != key_column]
        for batch, batch_keys in _batches(file, columns, names.to_pylist(), keys):
            values = {name: _values(batch[name]) for name in batch.schema.names}
            for row, key in enumerate(batch_keys):
                yield _sample(key, {name: column[row] for name, column in values.items()}, image)


def _batches(
    file: pq.ParquetFile, columns: list[str], names: list[str], keys: Collection[str] | None
) -> Iterator[tuple[pa.RecordBatch, list[str]]]:
    """The wanted rows with their keys. A row group is read only as far as its last wanted row."""
    end = 0
    for group in range(file.num_row_groups):
        details = file.metadata.row_group(group)
        start, end = end, end + details.num_rows
        last = next((row for row in reversed(range(start, end)) if keys is None or names[row] in keys), None)
        if last is None:
            continue
        size = rows_per_batch(details, BATCH_BYTES, 4096)
        for batch in file.iter_batches(size, [group], columns, use_threads=False):
            here = names[start : start + len(batch)]
            rows = [row for row, key in enumerate(here) if keys is None or key in keys]
            if rows:
                yield batch if len(rows) == len(batch) else batch.take(rows), [here[row] for row in rows]
            if (start := start + len(batch)) > last:
                break


def _values(column: pa.Array) -> Sequence[Any]:
    """Python values. A list of floats comes as a numpy array, which is a hundred times cheaper."""
    values: Sequence[Any] = (
        column.to_numpy(zero_copy_only=False) if is_vector(column.type) else column.to_pylist()
    )
    return values


def refusal(name: str, value: Any) -> str | None:
    size = len(value) if isinstance(value, str | bytes) else 0
    return over_limit(name, size) if size > MAX_CAPTION_BYTES else None


def _sample(key: str, fields: dict[str, Any], column: str | None) -> Sample | Rejected:
    image = fields.pop(column) if column else None
    if isinstance(image, dict):
        if image.get("path"):
            fields.setdefault(PATH_FIELD, image["path"])
        image = image["bytes"]
    for name, value in (("image", image), *fields.items()):
        if reason := refusal(name, value):
            return Rejected(key, reason)
    if not image:
        return Sample(key, None, "", fields)
    return Sample(key, image, SIGNATURES.get(image[:4], "jpg"), fields)

"""Parquet shards: Hugging Face's, img2dataset's, and tables of text or vectors without images."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.pool import storage
from dataselect.pool.model import IMAGE_FIELDS, MAX_CAPTION_BYTES, Rejected, Sample, Shard, over_limit
from dataselect.pool.remote import reading

KEY_COLUMNS = ("__key__", "key")
IMAGE_COLUMNS = ("image", "img", *IMAGE_FIELDS, "image_bytes", "image_data", "bytes")
PATH_FIELD = "image_path"  # the file name that Hugging Face keeps beside the bytes
BATCH_BYTES = 8 << 20
SIGNATURES = {b"\x89PNG": "png", b"RIFF": "webp"}


@contextmanager
def open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    with storage.open_file(url) as file:
        with reading():
            # With a buffer, a row group is read page by page and never whole.
            table = pq.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
        yield table


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_image_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and any(part.name == "bytes" and _is_binary(part.type) for part in kind)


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
    possible = [field for field in schema if _is_binary(field.type) or _is_image_struct(field.type)]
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


def row_keys(file: pq.ParquetFile) -> tuple[str | None, list[str]]:
    """The key column and its values if they tell the rows apart, else the rows' numbers from 0."""
    schema = file.schema_arrow
    for name in KEY_COLUMNS:
        if name in schema.names and not pa.types.is_nested(schema.field(name).type):
            keys = file.read([name], use_threads=False)[name].cast(pa.large_string()).to_pylist()
            if all(keys) and len(set(keys)) == len(keys):
                return name, keys
    return None, [str(row) for row in range(file.metadata.num_rows)]


def read_parquet(shard: Shard, keys: Collection[str] | None) -> Iterator[Sample | Rejected]:
    with open_parquet(shard.url) as file, reading():
        key_column, names = row_keys(file)
        image = image_column(file.schema_arrow)
        columns = [name for name in file.schema_arrow.names if name != key_column]
        for batch, batch_keys in _batches(file, columns, names, keys):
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
        size = min(max(BATCH_BYTES * details.num_rows // max(details.total_byte_size, 1), 1), 4096)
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


def _sample(key: str, fields: dict[str, Any], column: str | None) -> Sample | Rejected:
    image = fields.pop(column) if column else None
    if isinstance(image, dict):
        if image.get("path"):
            fields.setdefault(PATH_FIELD, image["path"])
        image = image["bytes"]
    for name, value in (("image", image), *fields.items()):
        is_long = isinstance(value, str | bytes) and len(value) > MAX_CAPTION_BYTES
        if is_long and (reason := over_limit(name, len(value))):
            return Rejected(key, reason)
    if not image:
        return Sample(key, None, "", fields)
    # Trainers look for jpg, png and webp, and decode by content.
    return Sample(key, image, SIGNATURES.get(image[:4], "jpg"), fields)

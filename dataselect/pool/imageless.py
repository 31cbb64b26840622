"""Indexing a Parquet file without images. It may have millions of rows, so this works on whole columns."""

import hashlib

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.pool import columns, parquet
from dataselect.pool.model import LABEL_FIELDS, MAX_CAPTION_BYTES

KEY = "\0key"  # beside columns of any name
NO_ROWS = pa.schema({"key": pa.string(), "has_image": pa.bool_()})


def index_columns(file: pq.ParquetFile) -> tuple[pa.Table, str, list[tuple[str, str]]]:
    """The small columns, a digest of the keys, texts and vectors, and the rejects."""
    parquet.check_sizes(file)
    key_column, keys = parquet.row_keys(file)
    schema = pa.schema(field for field in file.schema_arrow if field.name != key_column)
    digests = {name: columns.Digest() for name in (KEY, *filter(None, map(_content_name, schema)))}
    pieces, rejects, start = [], [], 0
    for batch in file.iter_batches(1 << 14, columns=schema.names, use_threads=False):
        batch = batch.append_column(KEY, keys[start : start + len(batch)].combine_chunks())
        start += len(batch)
        batch, refused = _within_limits(batch)
        rejects += refused
        for name, digest in digests.items():
            digest.add(batch[name])
        pieces.append(_small_columns(batch))
    table = columns.concatenated(pieces) if pieces else NO_ROWS.empty_table()
    whole = hashlib.sha256("".join(digest.hexdigest() for digest in digests.values()).encode())
    return table, whole.hexdigest()[:32], rejects


def _content_name(field: pa.Field) -> str | None:
    is_content = columns.is_text(field.type) or parquet.is_vector(field.type)
    return field.name if is_content and field.name.lower() not in LABEL_FIELDS else None


def _within_limits(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[tuple[str, str]]]:
    reasons: dict[int, str] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.nbytes > MAX_CAPTION_BYTES and (
            columns.is_text(column.type) or parquet.is_binary(column.type)
        ):
            sizes = pc.binary_length(column.cast(pa.large_binary()))
            for row in pc.indices_nonzero(pc.greater(sizes, MAX_CAPTION_BYTES)).to_pylist():
                if reason := parquet.refusal(name, column[row].as_py()):
                    reasons.setdefault(row, reason)
    if not reasons:
        return batch, []
    rejects = [(batch[KEY][row].as_py(), reasons[row]) for row in sorted(reasons)]
    return batch.filter([row not in reasons for row in range(len(batch))]), rejects


def _small_columns(batch: pa.RecordBatch) -> pa.Table:
    table = {"key": batch[KEY], "has_image": pa.repeat(False, len(batch))}
    for field in {field.name.lower(): field for field in batch.schema if field.name != KEY}.values():
        if (kind := columns.plain_type(field.type)) is not None:
            table[columns.column_name(field.name)] = columns.convert(batch[field.name], kind)
        elif not parquet.is_vector(field.type) and not parquet.is_binary(field.type):
            values = [columns.small_value(field.name, value) for value in batch[field.name].to_pylist()]
            table[columns.column_name(field.name)] = columns.from_values(values)
    return pa.table(table)

"""Manifests as CSV, TSV and JSON lines."""

import json
import math
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from dataselect.manifests.columns import Column, is_text

# A spreadsheet runs a cell that starts like this, but shows it as text after an apostrophe. Values that
# already look guarded get a second one, so that reading always takes one off. The guard also shields
# the spaces and byte order marks that readers strip.
FORMULA = r"'*[=+\-@\s\x{feff}]"


def write_delimited(table: pa.Table, file: BinaryIO, delimiter: str) -> None:
    """Quote only where a value calls for it, so that `cut` and `awk` can read an ordinary manifest."""
    from pyarrow import csv

    table = _map_text(table, f"^({FORMULA})", r"'\1")
    special = rf'["\r\n{delimiter}]|\s$'
    quoted = any(_holds(column, special) for column in table.columns if is_text(column.type))
    options = csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if quoted else "none"
    )
    file.write(f"{delimiter.join(table.column_names)}\n".encode())
    csv.write_csv(table, file, options)


def from_cells(table: pa.Table) -> pa.Table:
    """Undo `write_delimited`. The table has a manifest's columns, all as text."""
    from dataselect.pool.tables import typed_columns

    about = [name for name in table.column_names if name not in ("shard", "key")]
    typed = typed_columns(table.select(about), keep_as_text="uid")
    columns = {name: typed.get(name, table[name]) for name in table.column_names}
    if "label" in typed and not pa.types.is_integer(typed["label"].type):
        columns["label"] = pc.if_else(pc.equal(table["label"], ""), None, table["label"])
    return _map_text(pa.table(columns), rf"^ *'({FORMULA})", r"\1")


def write_json_lines(table: pa.Table, file: BinaryIO) -> None:
    encode = json.JSONEncoder(ensure_ascii=True).encode
    for batch in table.to_batches(65_536):
        rows = ({name: _json_value(value) for name, value in row.items()} for row in batch.to_pylist())
        file.write("".join(f"{encode(row)}\n" for row in rows).encode())


def _json_value(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _holds(column: Column, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _map_text(table: pa.Table, pattern: str, replacement: str) -> pa.Table:
    for index, column in enumerate(table.columns):
        if is_text(column.type):
            column = column.cast(pa.string())
            if _holds(column, pattern):
                column = pc.replace_substring_regex(column, pattern, replacement)
            table = table.set_column(index, table.column_names[index], column)
    return table

"""Tables as people save them. A CSV cell is always text here, so `000012` and `NA` stay what they are."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import islice
from os import PathLike, fspath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dataselect.errors import DataselectError
from dataselect.pool import columns, parquet, storage
from dataselect.pool.remote import Unreadable, reading
from dataselect.pool.urls import absolute, ending, redact

ENDINGS = ("csv", "tsv", "jsonl", "ndjson", "parquet", "pq")
DELIMITERS = ",;\t|"
DELIMITER_KEY = b"delimiter"
HEAD_CHARACTERS = 1 << 18
HEAD_ROWS = 50
JSON_ROWS = 1 << 16
UNCLOSED = "a quotation mark is never closed"


def read_table(path: str | PathLike[str], expect: Sequence[str] = ("key", "uid")) -> pa.Table:
    """CSV, TSV, JSON lines or Parquet. A row with a name from `expect` is the header, below any title."""
    url = absolute(fspath(path))
    kind = ending(redact(url))
    with explained(url, "save it as Parquet, or as CSV in UTF-8 with a header row"):
        if kind in ("parquet", "pq"):
            with parquet.open_parquet(url) as file, reading():
                return file.read()
        if kind in ("xls", "xlsx", "ods", "numbers"):
            raise Unreadable("it is a spreadsheet")
        data = storage.read_bytes(url)
        if kind in ("json", "jsonl", "ndjson"):
            return _from_json(text_of(data))
        return _from_delimited(data, "\t" + DELIMITERS if kind == "tsv" else DELIMITERS, expect)


@contextmanager
def explained(url: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        advice = "check the path" if str(error) == "it is not there" else way_out
        raise DataselectError(f"{redact(url)} cannot be read ({error}): {advice}.") from None


def text_of(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line} is not UTF-8") from None


def find_column(names: list[str], wanted: str) -> str | None:
    """The name as written, else in another letter case."""
    alike = (name for name in names if name.strip().lower() == wanted.strip().lower())
    return wanted if wanted in names else next(alike, None)


def _from_json(text: str) -> pa.Table:
    """A bounded number of rows are Python objects at a time."""
    with reading():
        records = iter(json.loads(text)) if text[:100].lstrip().startswith("[") else _json_lines(text)
    pieces = [_from_records(some) for some in iter(lambda: list(islice(records, JSON_ROWS)), [])]
    return columns.concatenated(pieces) if pieces else pa.table({})


def _from_records(records: list[Any]) -> pa.Table:
    if not all(isinstance(record, dict) for record in records):
        raise Unreadable("a row is not a JSON object")
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: columns.from_values([record.get(name) for record in records]) for name in names})


def _json_lines(text: str) -> Iterator[Any]:
    for number, line in enumerate((found.group() for found in re.finditer(r".*\n?", text)), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError:
            raise Unreadable(f"line {number} is not JSON") from None


def _from_delimited(data: bytes, delimiters: str, expect: Sequence[str]) -> pa.Table:
    text = text_of(data)[:HEAD_CHARACTERS]
    heads = {delimiter: _head(text, delimiter) for delimiter in delimiters}
    delimiter = max(heads, key=lambda delimiter: _fit(heads[delimiter], expect))
    if not heads[delimiter]:
        raise Unreadable("it is empty")
    header, start = _header(heads[delimiter], expect)
    names = [name.strip() for name in header]
    body = data.removeprefix(codecs.BOM_UTF8)[len(text[:start].encode()) :]
    table = _body(body, delimiter, len(names), text.count("\n", 0, start))
    repeated = [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]
    if repeated:
        raise Unreadable(f"it has two columns named {repeated[0]}")
    named = {name: column for name, column in zip(names, table.columns, strict=True) if name}
    return pa.table(named, metadata={DELIMITER_KEY: delimiter})


Head = list[tuple[list[str], int]]  # the first rows that are not blank, and the offset after each


def _head(text: str, delimiter: str) -> Head:
    lines = io.StringIO(text, newline="")
    rows: Head = []
    with suppress(csv.Error):
        reader = csv.reader(iter(lines.readline, ""), delimiter=delimiter, skipinitialspace=True)
        rows.extend(islice(((row, lines.tell()) for row in reader if "".join(row).strip()), HEAD_ROWS))
    return rows


def _width(head: Head) -> int:
    counts = Counter(len(row) for row, _ in head)
    return max(counts, key=lambda width: (counts[width], width))


def _fit(head: Head, expect: Sequence[str]) -> tuple[bool, int, int]:
    """A delimiter is the right one if it cuts the header, and most rows, into the same number of cells."""
    if not head:
        return False, 0, 0
    header, _ = _header(head, expect)
    agreeing = sum(len(row) == len(header) for row, _ in head) if len(header) > 1 else 0
    return _names_any(header, expect), agreeing, len(header)


def _names_any(row: list[str], expect: Sequence[str]) -> bool:
    return any(find_column(row, name) is not None for name in expect)


def _header(head: Head, expect: Sequence[str]) -> tuple[list[str], int]:
    """The first row that names the expected column; else the first full one, since a title is one cell."""
    named = (line for line in head if _names_any(line[0], expect))
    width = _width(head)
    full = (line for line in head if len(line[0]) >= width and (width == 1 or "".join(line[0][1:]).strip()))
    return next(named, None) or next(full, head[0])


def _body(data: bytes, delimiter: str, width: int, lines_above: int) -> pa.Table:
    names = [str(place) for place in range(width)]
    if not data or data.isspace():
        return pa.schema(dict.fromkeys(names, pa.string())).empty_table()
    ragged = []

    def judge(row: Any) -> str:
        if row.text.strip(f" \t{delimiter}"):
            ragged.append(f"row {lines_above + row.number} has {row.actual_columns} cells, and not {width}")
        return "error" if ragged else "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=16 << 20),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=judge),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        raise Unreadable(ragged[0] if ragged else UNCLOSED) from None
    if len(table) and "\n" in table[-1][-1].as_py() and data.count(b'"') % 2:
        raise Unreadable(UNCLOSED)
    filled = (pc.match_substring_regex(column, r"\S") for column in table.columns)
    return table.filter(reduce(pc.or_, filled))


def is_delimited(table: pa.Table) -> bool:
    return DELIMITER_KEY in (table.schema.metadata or {})


def typed_columns(table: pa.Table, keep_as_text: str) -> dict[str, pa.ChunkedArray]:
    """The small columns. Those of a CSV file are numbers where every cell is one, and null where blank."""
    plain = columns.plain_columns(table)
    if not is_delimited(table):
        return plain
    delimiter = table.schema.metadata[DELIMITER_KEY]
    cells = {name: columns.blank_to_null(column) for name, column in plain.items()}
    return {name: text if name == keep_as_text else _typed(text, delimiter) for name, text in cells.items()}


def _typed(text: pa.ChunkedArray, delimiter: bytes) -> pa.ChunkedArray:
    if delimiter == b";":  # where cells are parted by semicolons, the comma is the decimal mark
        numbers = columns.numbers_if_all(pc.replace_substring(text, ",", "."))
        return text if columns.is_text(numbers.type) else numbers
    return columns.numbers_if_all(text)

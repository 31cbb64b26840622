"""Giving a field one type, though samples and shards disagree on it."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.pool.model import CAPTION_FIELDS, OWN_COLUMNS, first_text

MAX_NESTED_CHARACTERS = 2048
INTEGER = r"^-?(0|[1-9]\d{0,17})(\.0*)?$"  # spreadsheets and pandas write 3 as 3.0
DECIMAL = r"^[-+]?(((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|inf|infinity)$"
NO_NUMBER = ["", "na", "n/a", "nan", "null", "none", "-", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"]


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that a column has in the catalog, or None if it is no single small value."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if is_text(kind) or kind == pa.uint64():
        return pa.string()
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return pa.float64()
    return kind if pa.types.is_temporal(kind) or kind in (pa.bool_(), pa.null()) else None


def plain_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    kinds = {field.name: plain_type(field.type) for field in table.schema}
    return {name: convert(table[name], kind) for name, kind in kinds.items() if kind is not None}


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    distinct = set(kinds) - {pa.null()}
    if len(distinct) == 1:
        return distinct.pop()
    return pa.float64() if distinct == {pa.int64(), pa.float64()} else pa.string()


def common_types(fields: Iterable[tuple[str, pa.DataType]]) -> dict[str, pa.DataType]:
    kinds = defaultdict(set)
    for name, kind in fields:
        kinds[name].add(kind)
    return {name: common_type(found) for name, found in kinds.items()}


def concatenated(tables: list[pa.Table]) -> pa.Table:
    types = common_types((field.name, field.type) for table in tables for field in table.schema)
    alike = [{name: convert(table[name], types[name]) for name in table.column_names} for table in tables]
    return pa.concat_tables(map(pa.table, alike), promote_options="default")


def convert(column: Any, kind: pa.DataType) -> Any:
    return column if column.type == kind else column.cast(kind, safe=False)


def column_name(name: str) -> str:
    return f"meta_{name}" if name.lower() in OWN_COLUMNS else name


def small_value(name: str, value: Any) -> Any:
    """None for a vector, a long list or another picture."""
    if not isinstance(value, list | dict):
        return None if hasattr(value, "dtype") else value
    if name.lower() in CAPTION_FIELDS:
        return first_text(value) or None
    return None if len(value) > 64 or (isinstance(value, dict) and "bytes" in value) else value


def from_values(values: list[Any]) -> pa.Array:
    """Python values as one column: numbers if all are, else text."""
    kinds = set(map(type, values)) - {type(None)}
    if (len(kinds) <= 1 or kinds == {int, float}) and not kinds & {list, dict}:
        try:
            column = pa.array(values)
            return convert(column, plain_type(column.type) or pa.string())
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    return pa.array([_as_text(value) for value in values], pa.string())


def _as_text(value: Any) -> bytes | None:
    """A list or an object is kept as JSON if it is short."""
    if value is None:
        return None
    if isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
        if len(value) > MAX_NESTED_CHARACTERS:
            return None
    return str(value).encode(errors="replace")


def blank_to_null(column: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def composed(text: Any) -> Any:
    """macOS writes é as two characters."""
    return text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFC")


def all_match(column: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())


def numbers_if_all(column: Any) -> Any:
    """Text as integers, floats or booleans if every value is one. `007` and long ids stay text."""
    values = _spelled_plainly(column)
    if all_match(values, INTEGER):
        return pc.replace_substring_regex(values, r"\.0*$", "").cast(pa.int64())
    if all_match(values, DECIMAL):
        return values.cast(pa.float64())
    return values.cast(pa.bool_()) if all_match(values, "^(true|false)$") else column


def _spelled_plainly(column: Any) -> Any:
    lowered = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(column)), "−", "-")
    return pc.if_else(pc.is_in(lowered, pa.array(NO_NUMBER)), None, lowered)


def stray_text(column: Any) -> str | None:
    """In a column of text that is mostly numbers, the first value that is none."""
    values = _spelled_plainly(column).drop_null()
    others = values.filter(pc.invert(pc.match_substring_regex(values, rf"^\d+$|{DECIMAL}")))
    return others[0].as_py() if 0 < 2 * len(others) < len(values) else None


def listed(names: Iterable[str], most: int = 30) -> str:
    shown = [name[:40] for name in names]
    return ", ".join(shown[:most] + ["…"] * (len(shown) > most))


class Digest:
    """A hash of a column of text or of vectors that does not depend on how it is cut into pieces."""

    def __init__(self) -> None:
        self._lengths, self._contents = hashlib.sha256(), hashlib.sha256()

    def add(self, column: pa.Array) -> None:
        if hasattr(column.type, "value_type") and not pa.types.is_dictionary(column.type):
            lengths, contents = pc.list_value_length(column), np.asarray(column.flatten()).data
        else:
            text = column.cast(pa.string())
            whole = pa.ListArray.from_arrays([0, len(text)], text.fill_null(""))
            lengths, contents = pc.binary_length(text), pc.binary_join(whole, "")[0].as_buffer()
        self._lengths.update(np.asarray(lengths.cast(pa.int64()).fill_null(-1)).data)
        self._contents.update(contents)

    def hexdigest(self) -> str:
        return hashlib.sha256(self._lengths.digest() + self._contents.digest()).hexdigest()[:32]

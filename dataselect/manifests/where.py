"""`--where`: one SQL condition over the samples' columns, run by a DuckDB that cannot reach any file."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.columns import from_numpy, to_numpy
from dataselect.manifests.rows import Piece
from dataselect.threads import ordered_map, usable_cores

ROW = "dataselect row"  # window functions reorder rows, so each carries its number
LISTED_COLUMNS = 40
PIECES_PER_QUERY = 6  # starting a query costs about as much as judging a piece
EXAMPLE = """--where "width >= 200 AND caption LIKE '%dog%'\""""


class Outcome(NamedTuple):
    passed: np.ndarray  # bool, per row
    unknown: np.ndarray  # bool: neither true nor false, because a value is missing


@dataclass(frozen=True)
class Where:
    text: str
    names: frozenset[str]  # every identifier that may be a column, in lower case as SQL compares them
    star: bool  # it has a `*` or `COLUMNS(…)`, which may mean any column
    compares: bool  # it has a window or a subquery, which must see all samples at once

    @classmethod
    def parse(cls, text: str) -> "Where":
        text = text.encode(errors="surrogateescape").decode(errors="replace")  # argv under an ASCII locale
        with _locked() as database:
            (tree,) = database.execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchone()
        nodes = list(_nodes(_condition(json.loads(tree), text)))
        names = (name.lower() for node in nodes for name in node.get("column_names", ()))
        kinds = {node.get("class") for node in nodes}
        return cls(text, frozenset(names), "STAR" in kinds, not kinds.isdisjoint(("WINDOW", "SUBQUERY")))

    def mentions(self, column: str) -> bool:
        return column.lower() in self.names

    def columns(self, available: Iterable[str]) -> list[str]:
        """Those of `available` that the condition reads."""
        return [column for column in available if self.star or self.mentions(column)]

    def check(self, schema: pa.Schema) -> None:
        """Fail now, without any data, on an unknown column or a wrong type."""
        self.evaluate(pa.Table.from_batches([], schema))

    def evaluate(self, table: pa.Table) -> Outcome:
        """The table is `samples` to a subquery."""
        with _locked() as database:
            rows, answers = self._answers(database, table, numbered=True)
        outcome = Outcome(*np.zeros((2, table.num_rows), bool))
        outcome.passed[to_numpy(rows)], outcome.unknown[to_numpy(rows)] = _outcome(answers)
        return outcome

    def evaluate_pieces(self, read: Callable[[Piece], pa.Table], pieces: Sequence[Piece]) -> Outcome:
        """`evaluate` for a table in pieces, of which few are held unless the condition compares samples."""
        if self.compares:
            return self.evaluate(pa.concat_tables(ordered_map(read, pieces, usable_cores())))

        def judge(some: Sequence[Piece]) -> Outcome:
            with database.cursor() as own:  # a connection serves one thread
                return _outcome(*self._answers(own, pa.concat_tables(map(read, some)), numbered=False))

        with _locked() as database:
            parts = list(ordered_map(judge, batched(pieces, PIECES_PER_QUERY), usable_cores()))
        return Outcome(*map(np.concatenate, zip(*parts, strict=True)))

    def _answers(self, database: Any, table: pa.Table, numbered: bool) -> list[pa.ChunkedArray]:
        """The condition's values, after their row numbers if `numbered`."""
        import duckdb

        try:
            database.register("samples", self._samples(table))
            numbers = f'"{ROW}", ' if numbered else ""
            answers = pa.table(database.sql(f"SELECT {numbers}({self.text}\n) FROM samples"))
        except duckdb.Error as error:
            raise DataselectError(_explained(error, table.column_names, self._texts(table.schema))) from None
        if not pa.types.is_boolean(answers[-1].type) or answers.shape != (table.num_rows, 1 + numbered):
            raise UsageError(f"--where must be true or false for each sample, as in {EXAMPLE}.")
        return answers.columns

    def _texts(self, schema: pa.Schema) -> list[str]:
        return [
            field.name
            for field in schema
            if self.mentions(field.name) and field.type in (pa.string(), pa.large_string())
        ]

    def _samples(self, table: pa.Table) -> pa.Table:
        """Always with row numbers, since a condition may read no column at all."""
        names = self.columns(table.column_names)
        columns = [_nan_as_null(table[name]) for name in names]
        return pa.Table.from_arrays([from_numpy(np.arange(table.num_rows)), *columns], [ROW, *names])


def _outcome(answers: pa.ChunkedArray) -> Outcome:
    if not answers.null_count:
        return Outcome(to_numpy(answers), np.zeros(len(answers), bool))
    return Outcome(to_numpy(pc.and_kleene(answers, answers.is_valid())), to_numpy(answers.is_null()))


@contextmanager
def _locked() -> Iterator[Any]:
    """An expression could otherwise call `read_text`, load an extension, or scan a Python variable."""
    import duckdb

    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
    }
    with duckdb.connect(config=settings) as database:
        database.execute("SET enable_progress_bar = false")  # it draws on stdout
        database.execute("SET enable_external_access = false")
        database.execute("SET lock_configuration = true")
        yield database


def _condition(tree: dict[str, Any], text: str) -> dict[str, Any]:
    """The one expression of a parsed `SELECT …` that has nothing else."""
    if tree["error"]:
        cause = tree["error_message"].splitlines()[0]
        raise UsageError(f"--where {text!r} is not valid SQL ({cause}): write it as in {EXAMPLE}.")
    query = tree["statements"][0]["node"]
    bare = query.get("from_table", {}).get("type") == "EMPTY" and not query["modifiers"]
    if len(tree["statements"]) > 1 or not bare or len(query["select_list"]) != 1 or query["where_clause"]:
        raise UsageError(f"--where takes one condition, not {text!r}: join several as in {EXAMPLE}.")
    return query["select_list"][0]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _nodes(branch)


def _nan_as_null(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """DuckDB puts NaN above every number, so `score > 0.3` would keep the samples that have no score."""
    if not pa.types.is_floating(column.type):
        return column
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    missing = pc.is_nan(column)
    return pc.if_else(missing, pa.nulls(1, column.type)[0], column) if pc.any(missing).as_py() else column


def _explained(error: Exception, columns: list[str], texts: list[str]) -> str:
    cause = re.sub(r"^[\w ]+ Error: ", "", str(error).splitlines()[0]).rstrip(".!")
    if unknown := re.match(r'Referenced column "?(.+?)"? (was )?not found', cause):
        listed = ", ".join(columns[:LISTED_COLUMNS]) + (", …" if len(columns) > LISTED_COLUMNS else "")
        return (
            f"--where names no column {unknown[1]!r}: use one of {listed}, and put text in 'single quotes'."
        )
    if "disabled" in cause:
        return "--where cannot read files: join them with --metadata, and name their columns."
    if ROW in cause:
        return "--where judges each sample: give an aggregate a window, as in `width > avg(width) OVER ()`."
    typed = "cast" in cause or "convert" in cause
    if typed and texts and re.search("VARCHAR|string", cause):
        return (
            f"--where needs a number, but {' or '.join(texts)} holds text: "
            f"mend any value that is no number, or write TRY_CAST({texts[0]} AS DOUBLE)."
        )
    return (
        f"--where failed ({cause}): {'convert the value with TRY_CAST' if typed else 'mend the condition'}."
    )

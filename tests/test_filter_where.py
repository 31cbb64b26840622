import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.rows import pieces
from dataselect.manifests.where import Where

TABLE = pa.table(
    {
        "Width": [100, 300, None, 400],
        "score": [float("nan"), 0.1, 0.5, 0.9],
        "caption": ["a dog", "width", "it's", None],
    }
)


@pytest.mark.parametrize(
    ("text", "columns", "passed", "unknown"),
    [
        ("width >= 200", ["Width"], [1, 3], [2]),
        ("score > 0.3 -- NaN is no score", ["score"], [2, 3], [0]),
        ("caption = 'width' OR caption = 'it''s'", ["caption"], [1, 2], [3]),
        ("width IS NULL OR score < 0.3", ["Width", "score"], [1, 2], [0]),
        ("row_number() OVER (ORDER BY score DESC) <= 2", ["score"], [2, 3], []),
        ("width > (SELECT avg(width) FROM samples)", ["Width"], [1, 3], [2]),
        ("true", [], [0, 1, 2, 3], []),
    ],
)
@pytest.mark.parametrize("group_rows", [1, 4])
def test_conditions(tmp_path, group_rows, text, columns, passed, unknown):
    where = Where.parse(text)
    pq.write_table(TABLE, tmp_path / "table", row_group_size=group_rows)
    outcome = where.evaluate_pieces(
        lambda piece: piece.read(TABLE.column_names), pieces(tmp_path / "table", np.arange(4))
    )
    assert where.columns(TABLE.column_names) == columns
    assert np.flatnonzero(outcome.passed).tolist() == passed
    assert np.flatnonzero(outcome.unknown).tolist() == unknown


def test_equals_numpy_on_a_table_of_many_batches():
    values = np.random.default_rng(0).random(400_000)
    table = pa.Table.from_batches(pa.table({"x": values}).to_batches(30_000))
    assert np.array_equal(Where.parse("x < 0.3").evaluate(table).passed, values < 0.3)


@pytest.mark.parametrize(
    "text", ["", "width >", "true; SELECT 1", "true, true", "true) OR (true", "1 FROM x"]
)
def test_anything_but_one_expression_is_wrong_usage(text):
    with pytest.raises(UsageError):
        Where.parse(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("widht > 1", "no column 'widht': use one of Width, score, caption"),
        ("width", "true or false"),
        ("max(width) > 1", "give an aggregate a window"),
        ("caption > 3", "caption holds text.*TRY_CAST"),
    ],
)
def test_mistakes_are_found_without_data(text, advice):
    with pytest.raises(DataselectError, match=advice):
        Where.parse(text).check(TABLE.schema)


@pytest.mark.parametrize("source", ["read_text('{}')", "read_csv('{}')", "'{}'", "glob('{}')"])
def test_a_condition_reaches_no_file(tmp_path, source):
    (tmp_path / "private.csv").write_text("a\n1\n")
    source = source.format(tmp_path / "private.csv")
    with pytest.raises(DataselectError, match=r"cannot read files|does not exist"):
        Where.parse(f"(SELECT count(*) FROM {source}) > 0").evaluate(TABLE)


def test_a_condition_on_pieces_is_as_confined(tmp_path):
    pq.write_table(TABLE, tmp_path / "table", row_group_size=2)
    where = Where.parse(
        "current_setting('enable_external_access') OR NOT current_setting('lock_configuration')"
    )
    outcome = where.evaluate_pieces(
        lambda piece: piece.read(["score"]), pieces(tmp_path / "table", np.arange(4))
    )
    assert outcome.passed.tolist() == [False] * 4


def test_a_condition_typed_under_an_ascii_locale():
    typed = "caption = 'émeu'".encode().decode("ascii", "surrogateescape")
    assert Where.parse(typed).evaluate(pa.table({"caption": ["gull", "émeu"]})).passed.tolist() == [
        False,
        True,
    ]


def test_answers_keep_their_rows_order_across_queries_and_threads(tmp_path):
    values = np.random.default_rng(0).random(1_500_000)
    pq.write_table(pa.table({"x": pa.array(values, mask=values > 0.9)}), tmp_path / "table", 200_000)
    every = pieces(tmp_path / "table", np.arange(len(values)))
    outcome = Where.parse("x < 0.3").evaluate_pieces(lambda piece: piece.read(["x"]), every)
    assert np.array_equal(outcome, [values < 0.3, values > 0.9])

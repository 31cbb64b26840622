import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataselect.errors import DataselectError
from dataselect.manifests import rows
from dataselect.manifests.matching import match
from dataselect.manifests.model import Manifest, ShardMark


def table_of(*samples):
    return pa.table(dict(zip(("shard", "key"), zip(*samples, strict=True), strict=True)))


def marks_of(folder=False, **digests):
    return {name: ShardMark(name, f"stamp of {digest}", digest, folder) for name, digest in digests.items()}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("many", [1, 1000])
@pytest.mark.parametrize("root", [None, "/pool"])
def test_equals_a_dictionary_lookup(seed, many, root, monkeypatch):
    monkeypatch.setattr("dataselect.manifests.matching.MANY_ROWS", many)
    monkeypatch.setattr("dataselect.manifests.lookup.ROWS_PER_CALL", 1 + seed)
    rng = random.Random(seed)
    everything = [(shard, key) for shard in ("a", "a/b", "b") for key in ("1", "b/1", "", "é", "éé")]
    pool, wanted = (
        rng.sample(everything, 10),
        rng.choices([*everything, ("c", "1"), (None, "1"), ("a", None)], k=20),
    )
    found = match(Manifest(table_of(*wanted), root).head(19), table_of(*pool), {})
    del wanted[19:]
    expected = [sample for sample in dict.fromkeys(wanted) if sample in pool]
    assert [pool[row] for row in found.rows] == expected
    assert found.positions.tolist() == [wanted.index(sample) for sample in expected]
    assert found.unmatched == sum(sample not in pool for sample in wanted)


def test_a_uid_names_every_sample_that_has_it():
    catalog = table_of(*[("a", key) for key in "wxyz"]).append_column("uid", [["AB", None, "cd", "ab"]])
    manifest = Manifest(pa.table({"uid": ["cd", "ab", "ef", None]}))
    found = match(manifest, catalog, {})
    assert (found.rows.tolist(), found.unmatched) == ([2, 0, 3], 2)
    with pytest.raises(DataselectError, match="this pool has none"):
        match(manifest, catalog.drop_columns("uid"), {})


def test_no_match_fails_and_shows_both_sides():
    with pytest.raises(DataselectError, match=r"shard 'x'.*shard 'a'"):
        match(Manifest(table_of(("x", "1"))), table_of(("a", "1")), {})


def test_lost_zeros_and_padding_are_mended_only_where_that_is_certain():
    catalog = table_of(("a", "0012"), ("a", "007"), ("a", "07"), ("a", "000"), ("003", "é.jpg"))
    wanted = table_of(("a", "12"), ("a", "7"), ("a ", " 0.0"), ("3", "e\u0301.jpg"), ("a", "07"))
    found = match(Manifest(wanted), catalog, {})
    assert (found.rows.tolist(), found.unmatched) == ([0, 3, 4, 2], 1)
    assert match(Manifest(wanted, "/pool"), catalog, {}).rows.tolist() == [2]  # no spreadsheet saves Parquet


def test_a_replaced_shard_is_refused_only_if_the_manifest_draws_on_it():
    catalog = table_of(("a", "1"), ("b", "1"))
    manifest = Manifest(table_of(("a", "1")), "/pool", shards=marks_of(a="x", b="y"))
    assert match(manifest, catalog, marks_of(a="x", b="new")).rows.tolist() == [0]
    assert match(manifest, catalog, marks_of(folder=True, a="grown")).rows.tolist() == [0]
    with pytest.raises(DataselectError, match="Shard a holds other images"):
        match(manifest, catalog, marks_of(a="new", b="y"))


def test_a_manifest_of_a_wider_or_narrower_source():
    wide, narrow = table_of(("0.tar", "k"), ("b/0.tar", "k")), table_of(("0.tar", "k"))
    wide_marks, narrow_marks = marks_of(**{"0.tar": "x", "b/0.tar": "y"}), marks_of(**{"0.tar": "y"})
    of_narrow = Manifest(narrow, "/pool/b", shards=narrow_marks)
    assert match(of_narrow, wide, wide_marks, "/pool").rows.tolist() == [1]
    assert match(of_narrow, narrow, narrow_marks, "/moved").rows.tolist() == [0]
    found = match(Manifest(wide, "/pool", shards=wide_marks), narrow, narrow_marks, "/pool/b")
    assert (found.positions.tolist(), found.unmatched) == ([1], 1)


@pytest.mark.parametrize("ascending", [False, True])
@pytest.mark.parametrize("count", [0, 3, 150])
def test_rows_read_by_group_equal_a_take_of_the_whole_file(tmp_path, count, ascending, monkeypatch):
    monkeypatch.setattr(rows, "STRETCH_ROWS", (16, 16))
    table = pa.table({"key": [str(n) for n in range(100)], "label": [n % 7 or None for n in range(100)]})
    table = table.add_column(0, "shard", [[f"{n // 13}.tar" for n in range(100)]])
    pq.write_table(table, tmp_path / "table.parquet", row_group_size=9)
    wanted = np.random.default_rng(0).integers(100, size=count)
    wanted = np.sort(wanted) if ascending else wanted
    assert rows.read_rows(tmp_path / "table.parquet", table.column_names, wanted) == table.take(wanted)
    assert rows.read_head(tmp_path / "table.parquet", table.column_names, count) == table[:count]

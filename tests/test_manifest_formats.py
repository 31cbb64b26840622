import csv
import errno
import io
import json
import subprocess
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.budget import Budget
from dataselect.manifests.formats import ENDINGS, check_output, read_manifest, write_manifest
from dataselect.manifests.model import Manifest, ShardMark

KEYED = [".parquet", ".csv", ".tsv", ".jsonl"]
AWKWARD = ["000012", "1e5", "NA", "null", "=1+1", "'=1+1", "'a", "-1", "+x", "@x", "../x", "a,b", "a;b"]
AWKWARD += ['a"b', '"', "a\tb", "\t=1", "a\nb", "a\r\nb", " a ", "é€😀", "\ufeffa", "a\\n", "key"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
names = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)
gains = st.none() | st.floats(allow_nan=False, allow_infinity=False)


def manifest_of(keys, **columns):
    table = pa.table({"shard": ["a/00.tar"] * len(keys), "key": keys, **columns})
    marks = {"a/00.tar": ShardMark("a/00.tar", "1-2", "abc")}
    return Manifest(table, "/pool", ("/pool/a/*.tar",), {"rank": {"ratio": "0.3"}}, marks)


@pytest.mark.parametrize("ending", KEYED)
@seeded
@given(rows=st.lists(st.tuples(names, names, gains), min_size=1, max_size=8))
@example(rows=[(name, name, 0.1) for name in AWKWARD])
@example(rows=[("\ufeffa", "1", None)])
def test_rows_come_back_the_same(tmp_path_factory, ending, rows):
    shards, keys, gain = zip(*rows, strict=True)
    table = pa.table({"shard": shards, "key": keys, "rank": range(len(rows)), "gain": pa.array(gain, "f8")})
    path = write_manifest(Manifest(table), str(tmp_path_factory.getbasetemp() / f"trip{ending}"))
    assert read_manifest(path).table.to_pylist() == table.to_pylist()


@pytest.mark.parametrize("ending", KEYED)
@pytest.mark.parametrize("labels", [[3, None, -2], ["cat", None, "=x"], ["007", "NA", "1.5"]])
def test_labels_keep_their_type(tmp_path, ending, labels):
    path = write_manifest(manifest_of(list("abc"), label=labels), str(tmp_path / f"m{ending}"))
    assert read_manifest(path).table["label"].to_pylist() == labels


@pytest.mark.parametrize(("ending", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_no_cell_is_a_formula(tmp_path, ending, delimiter):
    path = write_manifest(manifest_of(AWKWARD, label=AWKWARD), str(tmp_path / f"m{ending}"))
    with open(path, newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert len(cells) == 3 * (len(AWKWARD) + 1)
    assert not any(cell.startswith(tuple("=+-@\t\r ")) for cell in cells)


def test_parquet_carries_the_pool_and_the_recipe(tmp_path):
    manifest = manifest_of(["a", "b"])
    assert read_manifest(write_manifest(manifest, str(tmp_path / "new/folder/m.parquet"))) == manifest


def test_a_newer_format_is_refused_by_name(tmp_path):
    table = manifest_of(["a"]).table.replace_schema_metadata({"dataselect": json.dumps({"version": 7})})
    pq.write_table(table, tmp_path / "m.parquet")
    with pytest.raises(DataselectError, match=r"m\.parquet is a manifest of format 7.*upgrade"):
        read_manifest(str(tmp_path / "m.parquet"))


@seeded
@given(numbers=st.lists(st.integers(0, 2**128 - 1), min_size=1, max_size=20))
def test_npy_is_datacomps_sorted_pairs(tmp_path_factory, numbers):
    uids = [f"{number:032x}" for number in numbers]
    path = write_manifest(manifest_of(uids, uid=uids), str(tmp_path_factory.getbasetemp() / "m.npy"))
    expected = np.sort(np.array([(int(uid[:16], 16), int(uid[16:], 16)) for uid in uids], "u8,u8"))
    assert np.array_equal(np.load(path), expected)
    assert read_manifest(path).table["uid"].to_pylist() == sorted(uids)


@pytest.mark.parametrize("columns", [{}, {"uid": ["xyz"]}, {"uid": pa.array([None], pa.string())}])
def test_a_failed_write_leaves_the_old_file(tmp_path, columns):
    (tmp_path / "m.npy").write_bytes(b"old")
    with pytest.raises(DataselectError, match="uids"):
        write_manifest(manifest_of(["a"], **columns), str(tmp_path / "m.npy"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_empty_manifest_is_never_written(tmp_path):
    with pytest.raises(DataselectError, match="No sample is left"):
        write_manifest(manifest_of(["a"]).head(0), str(tmp_path / "m.csv"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", ENDINGS)
def test_remote_manifests(tmp_path, ending):
    url = f"memory://{tmp_path.name}/out/m{ending}"
    for uid in ("1" * 32, "2" * 32):
        assert write_manifest(manifest_of(["a"], uid=[uid]), url) == url
        assert read_manifest(url).table["uid"].to_pylist() == [uid]
    assert len(fsspec.filesystem("memory").find(f"/{tmp_path.name}")) == 1


def test_no_credential_is_printed(tmp_path):
    url = f"memory://user:hunter2@{tmp_path.name}/m.csv"
    with pytest.raises(DataselectError, match="not there") as error:
        read_manifest(url)
    assert "hunter2" not in str(error.value) + write_manifest(manifest_of(["a"]), url)


def test_wrong_outputs_are_refused_early(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(UsageError, match="in / for shards"):
        check_output(str(tmp_path / "keep.xlsx"))
    for name in ("file/m.csv", "folder.csv", "file/"):
        with pytest.raises(DataselectError, match="Cannot write"):
            check_output(f"{tmp_path}/{name}")


@pytest.mark.parametrize("content", [b"", b"\x93NUMPY nonsense\xff", b"name,size\na,1\n", b"shard,key\n"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_other_files_get_one_sentence(tmp_path, ending, content):
    (tmp_path / f"m{ending}").write_bytes(content)
    with pytest.raises(DataselectError, match=rf"^\S*m\{ending} [^\n]*\.$"):
        read_manifest(str(tmp_path / f"m{ending}"))


def test_a_spreadsheets_copy(tmp_path):
    text = "\ufeffMy picks;;;\r\n\r\nKey;SHARD;Gain;Note\r\n007;a.tar;0,5;x\r\n;;;\r\n'=1;a.tar;;y\r\n"
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert read_manifest(str(tmp_path / "m.csv")).table.to_pydict() == {
        "shard": ["a.tar", "a.tar"],
        "key": ["007", "=1"],
        "gain": [0.5, None],
    }


def test_a_dash_prints_rows_and_reads_a_path(tmp_path, capsysbinary, monkeypatch):
    def piped(text):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return read_manifest("-")

    manifest = manifest_of(["007"], rank=[0])
    write_manifest(manifest, "-")
    rows = capsysbinary.readouterr().out.decode()
    assert rows == "shard\tkey\trank\na/00.tar\t007\t0\n"
    assert piped(write_manifest(manifest, str(tmp_path / "m.parquet")) + "\n") == manifest
    with pytest.raises(DataselectError, match="command before this failed"):
        piped("")
    with pytest.raises(UsageError, match="leave -o -"):
        piped(rows)


def test_a_cut_imports_nothing_heavy(tmp_path):
    path = write_manifest(manifest_of(["a", "b"], uid=["1" * 32] * 2), str(tmp_path / "m.parquet"))
    script = f"""
import sys
from dataselect.manifests import budget, formats, matching
manifest = formats.read_manifest({path!r})
matching.match(manifest, manifest.table, manifest.shards, manifest.root)
for ending in formats.ENDINGS:
    formats.write_manifest(manifest.head(budget.Budget.parse("0.5", None).of(2)), {path!r} + ending)
print(sorted({{"torch", "numba", "pandas", "duckdb", "PIL", "fsspec"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@seeded
@given(thousandths=st.integers(1, 1000), candidates=st.integers(1000, 10**10))
@example(thousandths=290, candidates=100_000)
def test_a_ratio_is_a_decimal_that_rounds_down(thousandths, candidates):
    for ratio in (thousandths / 1000, Decimal(thousandths) / 1000, f"{thousandths / 1000:.3f}"):
        assert Budget.parse(ratio, None).of(candidates) == thousandths * candidates // 1000


@seeded
@given(counts=st.lists(st.integers(1, 40), min_size=2, max_size=2).map(sorted))
def test_smaller_cuts_are_prefixes(counts):
    manifest = manifest_of(AWKWARD)
    small, large = (manifest.head(Budget.parse(None, count).of(len(manifest))) for count in counts)
    assert len(large) == min(counts[1], len(AWKWARD))
    assert large.head(len(small)) == small


@pytest.mark.parametrize(
    ("ratio", "count", "advice"),
    [
        ("30", None, "use --ratio 0.3."),
        ("2.5%", None, "use --ratio 0.025."),
        (5000, None, "--count"),
        *((ratio, None, "above 0 and at most 1") for ratio in ("0", "-1", "nan", "0,3", "1e-999999999")),
        ("0.3", 5, "one of them"),
        (None, 0, "1 or more"),
    ],
)
def test_wrong_budgets(ratio, count, advice):
    with pytest.raises(UsageError, match=advice):
        Budget.parse(ratio, count)


def test_a_budget_of_none_fails():
    assert Budget.parse(0.29, None).of(100) == 29
    with pytest.raises(DataselectError, match="rounds down to none"):
        Budget.parse("0.01", None).of(99)


def test_a_disk_that_fails_under_an_early_row_group_leaves_the_old_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr("dataselect.manifests.formats.GROUP_ROWS", 2)
    old, path = manifest_of(list("abcde")), str(tmp_path / "m.parquet")
    write_manifest(old, path)
    errors = [OSError(errno.EIO, "Input/output error")]

    def fsync(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(DataselectError, match="Input/output error"):
        write_manifest(manifest_of(list("vwxyz")), path)
    assert read_manifest(path) == old

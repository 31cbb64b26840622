import json
from dataclasses import asdict

import pytest
from pool_files import catalog, hub_images, numbered, picture, put, put_parquet, put_tar

from dataselect.errors import DataselectError
from dataselect.pool import fields, joins
from dataselect.pool.class_names import read_class_names
from dataselect.pool.tables import read_table

KEYS = ["000012", "1e5", "NA", "=1+1", "a,b", 'say "hi"', "a\tb"]


@pytest.fixture
def photos(tmp_path):
    for name in ("000012.jpg", "b.jpg", "café.png"):
        put(tmp_path / "photos" / name, picture())
    return tmp_path / "photos"


def joined(pool, text, name="labels.csv", **options):
    return catalog(pool, [put(pool.parent / name, text)], **options)


def test_conventions_and_the_same_key_in_two_shards(tmp_path):
    members = numbered(2, cls=lambda n: f"{n}\n", txt=lambda n: " " * n or "a cat", json=lambda n: {"uid": n})
    put_tar(tmp_path / "0.tar", members)
    put_tar(tmp_path / "1.tar", {})
    put_tar(tmp_path / "2.tar", {"000000.jpg": picture(width=200), "9.txt": b"no image"})
    table, summary = catalog(tmp_path)
    assert table == {
        "shard": ["0.tar", "0.tar", "2.tar", "2.tar"],
        "key": ["000000", "000001", "000000", "9"],
        "has_image": [True, True, True, False],
        "uid": ["0", "1", None, None],
        "label": [0, 1, None, None],
        "caption": ["a cat", None, None, "no image"],
        "width": [16, 16, 200, None],
        "height": [12, 12, 12, None],
        "cls": [0, 1, None, None],
    }
    assert json.loads(json.dumps(asdict(summary)))["counts"] == [2, 0, 2]
    assert summary.notes == (
        "Labels come from cls: 2 classes; 2 samples have none.",
        "Captions come from txt; 2 samples have none.",
        "No image was found for 1 sample.",
    )


def test_fields_whose_types_differ(tmp_path):
    first = [
        {"score": 1, "id": 7, "Flag": True, "none": None, "WIDTH": 999, "HEIGHT": 5, "shard": 3},
        {"id": 2**70},
    ]
    second = [{"score": 0.5, "id": "x\ud800", "flag": False, "box": {"w": [1]}}, ["not an object"]]
    put_tar(tmp_path / "0.tar", numbered(2, json=first.__getitem__, cls=lambda n: n))
    put_tar(tmp_path / "1.tar", numbered(2, json=second.__getitem__, cls=lambda n: "cat") | {"x.json": b"{"})
    table, summary = catalog(tmp_path)
    assert table["score"] == [1.0, None, 0.5, None, None]
    assert table["id"] == ["7", str(2**70), "x?", None, None]
    assert table["Flag"] == [True, None, False, None, None]
    assert table["width"] == [999, 16, 16, 16, None]
    assert table["label"] == table["label_name"] == ["0", "1", "cat", "cat", None]
    assert (table["box"][2], table["meta_shard"][0], summary.class_names) == ('{"w": [1]}', 3, None)


def test_subfolders_are_classes(tmp_path):
    for name in ("top.jpg", "cats/a.jpg", "dogs/a.jpg", "dogs/b.jpg"):
        put(tmp_path / name, picture())
    table, summary = catalog(tmp_path)
    assert (table["label"], summary.label_source) == ([None, "cats", "dogs", "dogs"], "subfolders")
    assert "label" not in catalog(tmp_path / "dogs")[0]


def test_the_only_folder_of_a_captioned_pool_is_no_class(tmp_path):
    put(tmp_path / "images" / "a.jpg", picture())
    put(tmp_path / "images" / "a.txt", "\ufeffa cat\r\n")
    table, summary = catalog(tmp_path)
    assert (table["caption"], summary.label_source) == (["a cat"], None)


def test_choosing_the_label_and_the_caption(tmp_path):
    columns = {
        "image": hub_images(2),
        "label": [0, 1],
        "Coarse": [1.0, 1.0],
        "alt": ["a", "b"],
        "p": [0.5, 1],
    }
    put_parquet(tmp_path / "0.parquet", columns, {"label": ["cat", "dog"]})
    table, summary = catalog(tmp_path, label="coarse", caption="alt")
    assert (table["label"], table["meta_label"], table["caption"]) == ([1, 1], [0, 1], ["a", "b"])
    assert (summary.label_source, summary.class_names) == ("Coarse", None)
    with pytest.raises(DataselectError, match=r"--label corse names no field.*Coarse, alt, height"):
        catalog(tmp_path, label="corse")
    with pytest.raises(DataselectError, match="fractions"):
        catalog(tmp_path, label="p")


def test_batches_change_nothing_and_digests_follow_their_columns(tmp_path, monkeypatch):
    pool = put_tar(tmp_path / "pool" / "0.tar", numbered(9, txt=lambda n: "x" * n)).parent
    rows = [f"{number:06},{number % 3}\n" for number in (5, 0, 8, 3, 2, 7)]
    table, summary = joined(pool, "key,label\n" + "".join(rows))
    assert table["label"] == [0, None, 2, 0, None, 2, None, 1, 2]
    monkeypatch.setattr(fields, "BATCH_ROWS", 2)
    monkeypatch.setattr(joins, "SPILL_ROWS", 4)
    assert joined(pool, "key,label\n" + "".join(rows)) == (table, summary)
    other = joined(pool, "key,label\n" + "".join(rows[1:]))[1].digests
    assert other["caption"] == summary.digests["caption"]
    assert other["label"] != summary.digests["label"]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n000012.jpg,0\nb.jpg,1\ncafé.png,2",
        "\ufeffFile;LABEL\r\n000012.jpg;0\r\nb.jpg;1\r\ncafé.png;2\r\n",
        "file\tlabel\r000012\t0\rb\t1\rcafé\t2\r",
        "My labels, version 2\n\nfile,label\n\n000012.jpg,0\n,\n  \nb.jpg,1\ncafé.png,2\n",
        "My labels;;\n;;\nfile;label;\n000012.jpg;0;\nb.jpg;1;\ncafé.png;2;\n",
        'sep=;\n"file";"label"\n"000012.jpg";"0"\n"b.jpg";"1"\n"café.png";"2"\n',
        ",file,label\n0,photos/000012.jpg,0.0\n1,./b.jpg,1.0\n2,C:\\data\\café.png,2.0\n",
        "file , label\n12 , 0\nB.JPG , 1\ncafe\u0301.jpg , 2\n",
    ],
)
@pytest.mark.parametrize("on", [{}, {"on": "file"}], ids=["found", "given"])
def test_a_label_table_however_it_was_saved(photos, text, on):
    table, summary = joined(photos, text, **on)
    assert table["label"] == [0, 1, 2]
    assert summary.notes[0].lower() == "joined labels.csv on file to 3 of 3 samples."


def test_unmatched_and_repeated_rows_are_counted(photos):
    table, summary = joined(photos, "file,label\nb.jpg,cat\nb.jpg,dog\nx.jpg,cat\ny.jpg,cat\ncafé,NA\n")
    assert table["label"] == [None, "cat", "NA"]
    assert summary.notes[:3] == (
        "Joined labels.csv on file to 2 of 3 samples.",
        "2 rows of labels.csv matched no sample, such as 'x.jpg'.",
        "1 row of labels.csv repeated a name, whose first row was used, such as 'b.jpg'.",
    )


def test_cells_are_numbers_only_where_nothing_is_lost(photos):
    text = "file;score;zip;ok;n\n000012;0,5;007;TRUE;NA\nb;1e-2;10;false;3\ncafé;;12;;4\n"
    table, _ = joined(photos, text)
    assert (table["score"], table["zip"]) == ([0.5, 0.01, None], ["007", "10", "12"])
    assert (table["ok"], table["n"]) == ([True, False, None], [None, 3, 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo,label\nb,1\n", "no column file: give --on one of photo, label"),
        (
            "file,label\nx,1\n",
            "No file in labels.csv matches a sample .it has 'x' where a sample is named '0000",
        ),
        ("file,label\n", "No file in labels.csv matches"),
        ("file,label\nb,1\nc,2,3\nd,4\n", "row 3 has 3 cells"),
        ('file,label\nb,"cat\n000012,dog\n', "never closed"),
        ("file,label,Label\nb,1,2\n", "two columns named label"),
        ("file,label\ncafé,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("file,label\nb,1\n".encode("utf-16"), "not UTF-8"),
        ("", "empty"),
    ],
)
def test_a_table_that_cannot_be_joined_says_why(photos, text, message):
    with pytest.raises(DataselectError, match=message):
        joined(photos, text, on="file")


def test_a_name_never_goes_to_a_sample_in_another_folder(tmp_path):
    for name in ("cats/1.jpg", "cats/2.jpg", "dogs/1.jpg", "dogs/3.jpg", "dogs/3.png"):
        put(tmp_path / "pool" / name, picture())
    table, _ = joined(tmp_path / "pool", "file,n\ndata/dogs/1.jpg,1\nbirds/2.jpg,2\n3.png,3\n")
    assert table["n"] == [None, None, 1, None, 3]
    table, summary = joined(tmp_path / "pool", "file,n\n1.jpg,1\n2.jpg,2\n3.png,3\n")
    assert table["n"] == [None, 2, None, None, 3]
    assert "could not be told from another" in summary.notes[1]


def test_keys_that_repeat_across_shards_need_a_shard_column(tmp_path):
    for name in ("a.tar", "b.tar"):
        put_tar(tmp_path / "pool" / name)
    with pytest.raises(DataselectError, match="add a shard column"):
        joined(tmp_path / "pool", "key,label\n000000,1\n")
    table, _ = joined(tmp_path / "pool", "shard,key,label\nb.tar,000000,1\na.tar,000001,2\n")
    assert table["label"] == [None, 2, 1, None]
    assert joined(tmp_path / "pool", "shard,day\nb.tar,2\na.tar,1\n", on="shard")[0]["day"] == [1, 1, 2, 2]


def test_several_files_joined_on_a_field(tmp_path):
    members = numbered(4, cls=lambda n: 9, json=lambda n: {"uid": f"u{n % 3}"})
    pool = put_tar(tmp_path / "pool" / "0.tar", members)
    put_parquet(tmp_path / "meta" / "0.parquet", {"uid": ["u2"], "score": [1], "width": [640]})
    put_parquet(tmp_path / "meta" / "1.parquet", {"UID": ["u0"], "score": [0.5], "width": [320]})
    labels = put(tmp_path / "labels.jsonl", '{"uid": "u1", "label": 4}\n\n')
    table, _ = catalog(pool, [tmp_path / "meta" / "*.parquet", labels], on="uid")
    assert (table["uid"], table["score"]) == (["u0", "u1", "u2", "u0"], [0.5, None, 1, 0.5])
    assert (table["width"], table["label"]) == ([320, 16, 640, 320], [None, 4, None, None])


def test_hugging_face_rows_are_joined_by_their_file_names(tmp_path):
    pool = put_parquet(
        tmp_path / "0.parquet", {"image": hub_images(2), "label": [0, 1]}, {"label": ["a", "b"]}
    )
    table, summary = joined(pool, "file,label\nphoto1,0\n")
    assert (table["label"], summary.class_names) == ([None, 0], None)


def test_odd_keys_stay_the_same_strings(tmp_path):
    pool = put_tar(tmp_path / "pool" / "0.tar", {f"{key}.jpg": b"x" for key in [*KEYS, "../x"]})
    cells = [key.replace('"', '""') for key in [*KEYS, "../x"]]
    table, _ = joined(pool, "key,n\n" + "".join(f'"{cell}",{n}\n' for n, cell in enumerate(cells)))
    assert table["key"] == read_table(pool.with_name("labels.csv"))["key"].to_pylist() == [*KEYS, "../x"]
    assert table["n"] == list(range(8))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\nsea lion, grey\n"),
        ("a.txt", "\ufeffcat \r\n\r\nsea lion, grey\r\n\r\n"),
        ("a.txt", "1 sea lion, grey\n0 cat"),
        ("a.txt", "Our classes\n0: cat\n1: sea lion, grey\n"),
        ("a.csv", 'Name\ncat\n"sea lion, grey"\n'),
        ("a.csv", 'id,name\n0,cat\n1,"sea lion, grey"\n'),
        ("a.csv", "class;id\nsea lion, grey;1\ncat;0\n"),
        ("a.csv", 'id,name\n0.0,cat\n1.0,"sea lion, grey"\n'),
        ("a.csv", "id;name\n0;cat\n1;sea lion, grey\n"),
        ("a.csv", 'id,name,note\n0,cat,small; soft\n1,"sea lion, grey",\n'),
        ("a.tsv", "id\tname\n0\tcat\n1\tsea lion, grey\n"),
        ("a.tsv", "cat\nsea lion, grey\n"),
        ("a.json", '["cat", "sea lion, grey"]'),
        ("a.json", '{"sea lion, grey": 1, "cat": 0}'),
        ("fenced.txt", "```\ncat\nsea lion, grey\n```\n"),
        ("a.json", '{"0": ["n1", "cat"], "1": ["n2", "sea lion, grey"]}'),
    ],
)
def test_class_names_however_they_were_saved(tmp_path, name, text):
    assert read_class_names(str(put(tmp_path / name, text))) == {"0": "cat", "1": "sea lion, grey"}


def test_spaces_and_accents_have_one_spelling(tmp_path):
    names = put(tmp_path / "names.txt", "e\u0301meu\nsea\u00a0lion\n")
    assert read_class_names(str(names)) == {"0": "émeu", "1": "sea lion"}
    put(tmp_path / "pool" / "a b.jpg", picture())
    assert joined(tmp_path / "pool", "file,label\na\u00a0b.jpg,gull\n")[0]["label"] == ["gull"]


def test_class_names_must_cover_the_labels(tmp_path):
    pool = put_tar(tmp_path / "0.tar", numbered(2, cls=lambda n: n + 1))
    with pytest.raises(DataselectError, match="no name for label 2"):
        catalog(pool, class_names=put(tmp_path / "names.txt", "cat\ndog\n"))
    table, summary = catalog(pool, class_names=put(tmp_path / "names.txt", "1 cat\n2 dog\n"))
    assert (table["label_name"], summary.class_names) == (["cat", "dog"], ("0", "cat", "dog"))


@pytest.mark.parametrize("folder", ["n01440764", "007"])
def test_class_names_for_folders(tmp_path, folder):
    put(tmp_path / "pool" / folder / "a.jpg", picture())
    table, _ = catalog(tmp_path / "pool", class_names=put(tmp_path / "names.txt", f"{folder} tench\n"))
    assert (table["label"], table["label_name"]) == ([folder], ["tench"])


def test_what_looks_like_a_slip_is_pointed_out(photos):
    table, summary = joined(photos, "file,label,score\n000012,crème,1\nb,cre\u0300me,about 2\ncafé,Crème,3\n")
    assert table["label"] == ["crème", "crème", "Crème"]
    assert "score in labels.csv is taken as text, since 'about 2' is not a number." in summary.notes
    assert "The labels 'Crème' and 'crème' are taken as two classes." in summary.notes


def test_ids_never_fall_back_on_row_numbers_or_other_shards(tmp_path):
    pool = put_parquet(tmp_path / "0.parquet", {"image": hub_images(2), "id": [70, 71], "label": [1, 0]})
    for text in ("id,n\n0,5\n1,6\n", "file,n\n0.jpg,5\n", "shard,key,n\nother.parquet,0,5\n"):
        with pytest.raises(DataselectError, match="matches a sample"):
            joined(pool, text)
    assert joined(pool, "shard,key,n\n0,1,5\n")[0]["n"] == [None, 5]
    table, _ = joined(pool, "label,family\n0,birds\n1,fish\n", on="label")
    assert (table["label"], table["family"]) == ([1, 0], ["fish", "birds"])

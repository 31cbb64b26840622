import io
import json

import numpy as np
import pyarrow as pa
import pytest
from pool_files import catalog, hub_images, only_shard, picture, put, put_parquet, samples

from dataselect.errors import BadShard
from dataselect.pool import parquet, reading
from dataselect.pool.index import index_shard


def test_a_hugging_face_file(tmp_path):
    put_parquet(
        tmp_path / "0.parquet", {"image": hub_images(3), "label": [1, -1, 0]}, {"label": ["cat", "dog"]}
    )
    table, summary = catalog(tmp_path)
    assert [sample.image for sample in samples(tmp_path)] == [picture(0), picture(1), picture(2)]
    assert (table["key"], table["label"]) == (["0", "1", "2"], [1, None, 0])
    assert (table["label_name"], summary.class_names) == (["dog", None, "cat"], ("cat", "dog"))
    assert summary.notes == ("Labels come from label: 2 classes; 1 sample has none.",)


def test_shards_that_number_their_classes_differently_agree(tmp_path):
    put_parquet(tmp_path / "0.parquet", {"img": hub_images(2), "label": [0, 1]}, {"label": ["cat", "dog"]})
    put_parquet(tmp_path / "1.parquet", {"img": hub_images(2), "label": [0, 1]}, {"label": ["dog", "eel"]})
    table, _ = catalog(tmp_path)
    assert (table["label"], table["label_name"]) == ([0, 1, 1, 2], ["cat", "dog", "dog", "eel"])


def test_failed_downloads_are_counted(tmp_path):
    columns = {"key": ["007", "008", "009"], "jpg": [picture(), None, b""], "caption": ["a", "b", None]}
    table, summary = catalog(put_parquet(tmp_path / "0.parquet", columns))
    assert (table["key"], table["has_image"]) == (columns["key"], [True, False, False])
    assert (table["width"], table["caption"]) == ([16, None, None], ["a", "b", None])
    assert "No image was found for 2 samples." in summary.notes


@pytest.mark.parametrize("images", [{}, {"image": hub_images(2)}], ids=["text", "images"])
def test_a_key_that_repeats_is_only_a_field(tmp_path, images):
    table, _ = catalog(put_parquet(tmp_path / "0.parquet", {"key": ["C minor", "C minor"]} | images))
    assert (table["key"], table["meta_key"]) == (["0", "1"], ["C minor", "C minor"])


@pytest.mark.parametrize("keys", [[], ["0"], ["39", "7", "8"], [str(row) for row in range(0, 50, 3)]])
def test_reading_some_keys(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 2000)
    path = put_parquet(tmp_path / "0.parquet", {"image": hub_images(40), "n": range(40)}, row_group_size=8)
    assert samples(path, keys) == [sample for sample in samples(path) if sample.key in keys]


def mixed_columns():
    return {
        "text": ["first", "x" * (2 << 20), "", None],
        "label": pa.array([0, 1, 1, -1], pa.int8()),
        "source": pa.array(["web", "web", "book", None]).dictionary_encode(),
        "score": pa.array([0.5, 1, None, 2], pa.float32()),
        "tags": [["a", "b"], [], None, ["c"]],
        "embedding": pa.array(
            np.arange(16, dtype=np.float32).reshape(4, 4).tolist(), pa.list_(pa.float32(), 4)
        ),
        "blob": [b"\xff", b"", None, b"\x00"],
    }


def test_a_table_without_images_is_indexed_as_its_samples_would_be(tmp_path):
    fast = index_shard(only_shard(put_parquet(tmp_path / "a.parquet", mixed_columns())))
    slow = index_shard(only_shard(put_parquet(tmp_path / "b.parquet", mixed_columns() | {"jpg": [b""] * 4})))
    assert fast.table.column_names == ["key", "has_image", "text", "label", "source", "score", "tags"]
    assert fast.table.equals(slow.table.select(fast.table.column_names))
    assert fast.rejects == slow.rejects == [("1", "its text is over the limit of 1 MiB")]
    found = samples(tmp_path / "a.parquet")
    assert [sample.key for sample in found] == fast.table["key"].to_pylist()
    assert (found[1].fields["embedding"].tolist(), found[0].fields["blob"]) == ([8, 9, 10, 11], b"\xff")


def test_without_images_the_digest_covers_texts_and_vectors(tmp_path):
    def digest(row_group_size=9, **changes):
        columns = {"text": ["a", "bc"], "embedding": [[1.0], [2.0, 3.0]], "label": [0, 1]} | changes
        path = put_parquet(tmp_path / "0.parquet", columns, row_group_size=row_group_size)
        return index_shard(only_shard(path)).digest

    assert digest() == digest(label=[1, 0]) == digest(row_group_size=1)
    assert len({digest(), digest(text=["ab", "c"]), digest(embedding=[[1.0], [2.0, 4.0]])}) == 3


def test_a_row_as_tar_members(tmp_path):
    columns = {"image": [picture(format="PNG")], "label": [3], "caption": [["é", "b"]], "../v": [[0.5]]}
    members = reading.tar_members(samples(put_parquet(tmp_path / "0.parquet", columns))[0])
    assert np.load(io.BytesIO(members.pop(".._v.npy"))).tolist() == [0.5]
    assert json.loads(members.pop("json")) == {"label": 3, "caption": ["é", "b"]}
    assert members == {"png": picture(format="PNG"), "cls": b"3", "txt": "é".encode()}


@pytest.mark.parametrize("columns", [{"text": ["a"] * 9}, {"image": hub_images(9)}], ids=["text", "images"])
def test_a_cut_or_damaged_file_is_bad(tmp_path, columns):
    data = put_parquet(tmp_path / "0.parquet", columns).read_bytes()
    for content in (data[:-20], data[:4] + b"\xff" * 40 + data[44:]):
        with pytest.raises(BadShard, match=r"0\.parquet cannot be read"):
            index_shard(only_shard(put(tmp_path / "0.parquet", content)))


def test_an_empty_file_has_no_samples(tmp_path):
    put_parquet(tmp_path / "0.parquet", {"text": pa.array([], pa.string())})
    put_parquet(tmp_path / "1.parquet", {"text": ["a"]})
    assert catalog(tmp_path)[1].counts == (0, 1)

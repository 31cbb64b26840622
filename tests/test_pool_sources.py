import os
import subprocess
import sys
import time

import pytest
from pool_files import (
    hub_images,
    names,
    numbered,
    only_shard,
    picture,
    put,
    put_parquet,
    put_tar,
    samples,
    scan,
)

from dataselect.errors import BadShard, DataselectError, PendingShard, UsageError
from dataselect.pool import folders, sources
from dataselect.pool.index import index_shard
from dataselect.pool.reading import tar_members


@pytest.fixture
def three(tmp_path):
    for number in range(3):
        put_tar(tmp_path / "pool" / f"{number:03}.tar")
    return tmp_path / "pool"


@pytest.mark.parametrize(
    "pattern", ["", "/", "/*.tar", "/{000..002}.tar", "/00[0-2].tar", "/**/*.tar", "/00?.*"]
)
def test_every_spelling_gives_the_same_pool(three, pattern):
    pool, expanded = scan(f"{three}{pattern}"), scan(*three.iterdir())
    assert (pool.root, pool.shards) == (expanded.root, expanded.shards)
    assert (pool.root, names(three)) == (str(three), ["000.tar", "001.tar", "002.tar"])
    assert scan(*pool.sources) == pool


def test_double_colons_relative_paths_and_repeats(three, monkeypatch):
    monkeypatch.chdir(three)
    pool = scan("002.tar::../pool/000.tar", f"file://{three}/000.tar")
    assert [shard.name for shard in pool.shards] == ["000.tar", "002.tar"]
    assert pool.sources == (f"{three}/002.tar", f"{three}/000.tar")


def test_a_shell_expansion_may_name_paperwork_and_the_work_directory(three):
    put(three / "README", "hello")
    put(three / "classes.txt", "cat")
    put(three / "work" / "dataselect-work.json", "{}")
    put_parquet(three / "work" / "index" / "0.parquet", {"image": hub_images(1)})
    put_tar(three / ".cache" / "old.tar")
    assert scan(*three.glob("[!.]*")).shards == scan(three).shards == scan(three / "*").shards
    assert len(names(three)) == 3


@pytest.mark.parametrize("name", ["my data [v2]", "a{1,2}", "what?", "x::y", "café"])
def test_a_real_path_is_not_a_pattern(tmp_path, name):
    path = put_tar(tmp_path / name / f"{name}.tar")
    assert names(path) == names(path.parent) == [path.name]
    assert len(samples(path)) == 2
    if "::" not in name:
        assert names(path.parent / "*.tar") == [path.name]


def test_the_root_stays_when_a_shard_is_added(tmp_path):
    put_tar(tmp_path / "monday" / "0.tar")
    assert names(tmp_path / "*" / "*.tar") == ["monday/0.tar"]
    put_tar(tmp_path / "tuesday" / "0.tar")
    assert names(tmp_path / "*" / "*.tar") == ["monday/0.tar", "tuesday/0.tar"]


@pytest.mark.parametrize("pattern", ["none", "*.tgz", "{7..9}.tar", "none/*.tar", "000.tar/x.tar"])
def test_a_source_that_matches_nothing_fails(three, pattern):
    for allow_missing in (False, True):
        with pytest.raises(DataselectError, match="matches no"):
            scan(three / pattern, allow_missing=allow_missing)
    with pytest.raises(sources.MissingSource):
        scan(three, three / pattern)


def test_a_missing_member_needs_permission(three):
    (three / "004.tar").symlink_to(three / "unmounted")
    with pytest.raises(sources.MissingSource, match=r"003\.tar.*--allow-missing"):
        scan(three / "{000..004}.tar")
    pool = scan(three / "{000..004}.tar", allow_missing=True)
    assert (len(pool.shards), pool.missing) == (3, (f"{three}/003.tar", f"{three}/004.tar"))


def test_what_cannot_be_a_source_is_named(three):
    for source, message in [("pipe:cat 0.tar", "command"), (f"{three}/{{0..2.tar", "braces"), ("", "empty")]:
        with pytest.raises(UsageError, match=message):
            scan(source)
    with pytest.raises(DataselectError, match=r"more\.zip"):
        scan(three / "000.tar", put(three / "more.zip", "PK"))


def test_tables_and_pictures_among_shards_are_not_shards(three):
    put_parquet(three / "keep.parquet", {"shard": ["000.tar"], "key": ["000000"]})
    put_parquet(three / "metadata" / "0.parquet", {"uid": ["a"], "text": ["b"]})
    put(three / "assets" / "figure.png", picture(format="PNG"))
    put_parquet(three / "more.parquet", {"image": hub_images(1)})
    assert names(three) == ["000.tar", "001.tar", "002.tar", "more.parquet"]
    assert scan(three).ignored == ("assets/figure.png", "keep.parquet", "metadata/0.parquet")


def test_a_manifest_is_no_shard_of_a_text_pool_either(tmp_path):
    put_parquet(tmp_path / "train.parquet", {"text": ["a"]})
    put_parquet(tmp_path / "keep.parquet", {"shard": ["train.parquet"], "key": ["0"]})
    assert names(tmp_path / "*.parquet") == ["train.parquet"]


def download(folder, stem, finished=True):
    put_tar(folder / f"{stem}.tar", numbered(2, json=lambda n: {"key": f"{n:06}", "status": "success"}))
    table = {"key": ["000002", "000001", "000000"], "status": ["failed", "success", "success"]}
    put_parquet(folder / f"{stem}.parquet", table | {"similarity": [0.1, 0.2, 0.3]})
    if finished:
        put(folder / f"{stem}_stats.json", "{}")


def test_an_img2dataset_folder(tmp_path):
    download(tmp_path, "00000")
    download(tmp_path, "00001", finished=False)
    pool = scan(tmp_path)
    assert (names(tmp_path), pool.pending, pool.ignored) == (["00000.tar"], ("00001.tar",), ())
    assert scan(*tmp_path.iterdir()).shards == scan(tmp_path / "*.tar").shards == pool.shards
    assert index_shard(pool.shards[0]).table.select(["key", "status", "similarity"]).to_pydict() == {
        "key": ["000000", "000001"],
        "status": ["success", "success"],
        "similarity": [0.3, 0.2],
    }


def test_the_first_shard_of_a_download_is_pending_and_not_bad(tmp_path):
    download(tmp_path, "00000", finished=False)
    os.truncate(tmp_path / "00000.tar", 2000)
    with pytest.raises(BadShard):
        samples(tmp_path)
    put(tmp_path / "00000.parquet", "PAR1")
    with pytest.raises(PendingShard):
        samples(tmp_path)


def test_img2datasets_numbered_folders_are_not_classes(tmp_path):
    put(tmp_path / "00000" / "1.jpg", picture())
    put(tmp_path / "00001" / "2.jpg", picture())
    put(tmp_path / "00000_stats.json", "{}")
    put_parquet(tmp_path / "00000.parquet", {"key": ["1"]})
    assert (only_shard(tmp_path).label, scan(tmp_path).pending) == (None, ("00001",))


def test_stamps_see_a_nanosecond_and_a_sidecar(tmp_path):
    download(tmp_path / "tars", "0")
    put(tmp_path / "photos" / "a.jpg", picture())
    put(tmp_path / "photos" / "a.txt", "a cat")
    for name in ("tars/0.tar", "tars/0.parquet", "photos/a.jpg", "photos/a.txt"):
        path = tmp_path / name
        before, moment = only_shard(path.parent).stamp, path.stat().st_mtime_ns + 1
        os.utime(path, ns=(moment, moment))
        assert (only_shard(path.parent).stamp != before) == (path.stat().st_mtime_ns == moment)


def test_young_files_are_pending(three):
    put(three / "cats" / "old.jpg", picture(width=400, height=400))
    for path in [three / "000.tar", three / "cats" / "old.jpg"]:
        os.utime(path, (time.time() - 600,) * 2)
    put(three / "cats" / "new.jpg", picture())
    pool = scan(three, min_age=300)
    assert pool.pending == ("001.tar", "002.tar", "cats/new.jpg")
    assert [(shard.name, shard.files) for shard in pool.shards] == [("000.tar", ()), ("cats", ("old.jpg",))]


def test_each_image_in_a_folder_is_a_sample(tmp_path):
    images = ["a.1.jpg", "a.jpg", "a.png", "animals/cats/B.JPG", "été/é.webp"]
    for number, name in enumerate([*images, "._a.jpg", "Thumbs.db", "__MACOSX/a.jpg", ".git/a.jpg"]):
        put(tmp_path / name, picture(number))
    put(tmp_path / "a.txt", "both")
    put(tmp_path / "a.1.txt", "one")
    (tmp_path / "link.jpg").symlink_to(tmp_path / "a.jpg")
    (tmp_path / "animals" / "loop").symlink_to(tmp_path)
    (tmp_path / "animals" / "up").symlink_to(tmp_path.parent)
    (tmp_path / "knot").symlink_to(tmp_path / "knot")
    assert [(shard.name, shard.label) for shard in scan(tmp_path).shards] == [
        (".", None),
        ("animals/cats", "animals/cats"),
        ("été", "été"),
    ]
    assert [(sample.key, sample.image, sample.fields) for sample in samples(tmp_path)] == [
        ("a.1.jpg", picture(0), {"txt": b"one"}),
        ("a.jpg", picture(1), {"txt": b"both"}),
        ("a.png", picture(2), {"txt": b"both"}),
        ("link.jpg", picture(1), {}),
        ("B.JPG", picture(3), {}),
        ("é.webp", picture(4), {}),
    ]
    assert [sample.fields for sample in samples(tmp_path / "a.p*")] == [{"txt": b"both"}]


def test_broken_links_and_huge_files_in_a_folder_are_rejects(tmp_path):
    put(tmp_path / "fine.jpg", picture())
    (tmp_path / "broken.jpg").symlink_to(tmp_path / "nowhere")
    put(tmp_path / "wordy.jpg", picture())
    os.truncate(put(tmp_path / "wordy.txt", ""), 1 << 30)
    index = index_shard(only_shard(tmp_path))
    assert index.table["key"].to_pylist() == ["fine.jpg"]
    assert [key for key, _ in index.rejects] == ["broken.jpg", "wordy.jpg"]


def test_a_new_file_changes_one_part_of_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "PART_IMAGES", 16)
    for number in range(200):
        put(tmp_path / f"{number}.jpg", b"x")
    before = scan(tmp_path).shards
    put(tmp_path / "new.jpg", b"x")
    after = scan(tmp_path).shards
    assert len(set(before) - set(after)) <= 1
    assert max(len(shard.files) for shard in after) <= 16
    assert len({sample.key for sample in samples(tmp_path)}) == len(samples(tmp_path)) == 201
    assert set(sources.locate(str(tmp_path), ["."])) == set(after)


def test_locating_a_manifests_shards_after_a_move(three):
    moved = three.rename(three.with_name("moved"))
    assert sources.locate(str(moved), ["002.tar", "000.tar"]) == list(scan(moved).shards[::-2])
    for name, message in [("009.tar", "009.tar is not in"), ("../moved/000.tar", "outside the pool")]:
        with pytest.raises(DataselectError, match=message):
            sources.locate(str(moved), [name])


def test_scanning_tars_imports_nothing_heavy(three):
    code = (
        "import sys; from dataselect.pool import sources; sources.scan([sys.argv[1]]);"
        "print(sorted({'numpy', 'pyarrow', 'PIL', 'fsspec', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, three], text=True).strip() == "[]"


def test_a_manifest_does_not_crowd_out_a_few_small_images(tmp_path):
    put(tmp_path / "a.gif", b"tiny")
    put_parquet(tmp_path / "keep.parquet", {"shard": ["."], "key": ["a.gif"]})
    assert (names(tmp_path), scan(tmp_path).ignored) == (["."], ("keep.parquet",))
    assert tar_members(samples(tmp_path)[0]) == {"jpg": b"tiny"}

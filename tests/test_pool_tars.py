import errno
import gzip
import os
import tarfile
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pool_files import numbered, only_shard, picture, put, put_tar, samples, tar_bytes

from dataselect.errors import BadShard, PendingShard
from dataselect.pool import reading, tar_format
from dataselect.pool.index import index_shard, read_index, write_index
from dataselect.pool.remote import Unreadable


def special(kind, target=""):
    info = tarfile.TarInfo()
    info.type, info.linkname = kind, target
    return info


def walked(data):
    members = tar_format.walk(lambda offset, size: data[offset : offset + size])
    return [(name.decode(), data[offset : offset + size]) for name, offset, size, _ in members]


def test_keys_fields_and_what_is_ignored(tmp_path):
    junk = ["._0001.jpg", "a/._0001.jpg", "__MACOSX/a/0001.jpg", ".DS_Store", "README", "README.md"]
    members = {"a": special(tarfile.DIRTYPE), "./a/0001.jpg": b"1", "a/0001.seg.png": b"s", "0002.JPG": b"2"}
    members |= {"v1.0/3.png": b"mask", "v1.0/3.jpeg": b"3", "4.webp": b"4", "5.txt": b"alone"}
    found = samples(put_tar(tmp_path / "0.tar", members | dict.fromkeys(junk, b"junk")))
    assert [(sample.key, sample.image_field, sample.image, sample.fields) for sample in found] == [
        ("a/0001", "jpg", b"1", {"seg.png": b"s"}),
        ("0002", "jpg", b"2", {}),
        ("v1.0/3", "jpeg", b"3", {"png": b"mask"}),
        ("4", "webp", b"4", {}),
        ("5", "", None, {"txt": b"alone"}),
    ]
    assert reading.tar_members(found[0]) == {"jpg": b"1", "seg.png": b"s"}


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("aé =\n,", min_size=1, max_size=45), st.binary(max_size=600)), max_size=4))
def test_the_walk_gives_back_what_tarfile_wrote(format, files):
    members = [(f"{name}/{name}.bin", data) for name, data in files]
    assert walked(tar_bytes(members, format)) == members


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.permutations(list(numbered(4, txt=str, cls=str).items())), st.sets(st.sampled_from("0123")))
def test_members_in_any_order_are_paired(tmp_path_factory, mode, members, wanted):
    path = put_tar(tmp_path_factory.mktemp("any") / "0.tar", members, mode=mode)
    whole = samples(path)
    assert [sample.key for sample in whole] == list(dict.fromkeys(name[:6] for name, _ in members))
    assert {f"{s.key}.{f}": data for s in whole for f, data in reading.tar_members(s).items()} == dict(
        members
    )
    assert samples(path, {f"00000{n}" for n in wanted}) == [s for s in whole if s.key[-1] in wanted]


@pytest.mark.parametrize("name", ["0.tar.gz", "0.tgz", "0.tar", "0.TAR"])
def test_gzip_under_any_name(tmp_path, name):
    assert [sample.image for sample in samples(put_tar(tmp_path / name, mode="w:gz"))] == [
        picture(0),
        picture(1),
    ]


def test_a_field_twice_names_the_key_and_the_field(tmp_path):
    with pytest.raises(BadShard, match=r"0\.tar.*jpg of key 7 twice"):
        samples(put_tar(tmp_path / "0.tar", [("7.jpg", b"a"), ("8.jpg", b"b"), ("./7.JPG", b"c")]))


def test_every_cut_before_the_end_marker_is_noticed():
    data = tar_bytes(numbered(3, txt=str))
    end = len(data.rstrip(b"\0")) // 512 * 512 + 512 + 1024
    assert len(walked(data[:end])) == 6
    for cut in range(0, end, 128):
        with pytest.raises(Unreadable):
            walked(data[:cut])


def test_zeroed_tails_are_noticed(tmp_path):
    data = tar_bytes(numbered(20, txt=lambda n: "word " * 30))
    last_caption = len(data.rstrip(b"\0")) - 20
    for start in [*range(0, len(data) - 11_000, 1792), last_caption]:
        with pytest.raises(BadShard):
            samples(
                put(tmp_path / "0.tar", data[:start].ljust(len(data), b"\0") + bytes(10240 * (not start)))
            )


def test_a_hole_a_damaged_header_and_other_formats_are_bad(tmp_path):
    data = tar_bytes(numbered(9), tarfile.USTAR_FORMAT)
    packed = gzip.compress(data)
    wrong_checksum = packed[:-8] + bytes(4) + packed[-4:]
    hole = data[:1536] + bytes(1536) + data[3072:]
    for content in (hole, b"X" + data[1:], b"<html>" * 200, b"", packed[:-4], packed[:900], wrong_checksum):
        with pytest.raises(BadShard, match=r"^Shard 0\.tar cannot be read \(.+\): replace it"):
            samples(put(tmp_path / "0.tar", content))


def test_a_shard_that_changes_before_or_during_a_read_is_pending(tmp_path):
    shard = only_shard(put_tar(tmp_path / "0.tar"))
    started = reading.read(shard)
    next(started)
    put_tar(tmp_path / "0.tar", numbered(9))
    for read in (started, reading.read(shard)):
        with pytest.raises(PendingShard):
            list(read)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_hard_links_are_followed_and_symbolic_ones_rejected(tmp_path, mode):
    members = {
        "1.jpg": b"1",
        "2.jpg": special(tarfile.LNKTYPE, "1.jpg"),
        "3.jpg": special(tarfile.SYMTYPE, "/x"),
    }
    path = put_tar(tmp_path / "0.tar", members, mode=mode)
    assert [sample.image for sample in samples(path, ["2"])] == [b"1"]
    assert index_shard(only_shard(path)).rejects == [("3", "its jpg is a link; make the tar with `tar -h`")]


def header(name, size, format):
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(format)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_over_the_limits_are_skipped_unread(tmp_path, format):
    with open(tmp_path / "0.tar", "wb") as file:  # sparse, so it takes no room
        for name, size in (("huge.jpg", 100 << 30), ("wordy.txt", 1 << 30)):
            file.write(header(name, size, format))
            file.seek(size, os.SEEK_CUR)
        file.write(header("fine.jpg", 512, format) + b"x" * 512 + bytes(1024))
    index = index_shard(only_shard(tmp_path))
    assert index.table["key"].to_pylist() == [sample.key for sample in samples(tmp_path)] == ["fine"]
    assert index.rejects == [
        ("huge", "its jpg is over the limit of 256 MiB"),
        ("wordy", "its txt is over the limit of 1 MiB"),
    ]
    claim = header("huge.jpg", 100 << 30, format) + bytes(4096)
    for content in (claim, gzip.compress(claim)):
        with pytest.raises(BadShard):
            samples(put(tmp_path / "0.tar", content))


def test_a_full_disk_is_not_a_bad_shard(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", full)
    with pytest.raises(OSError, match="No space"):
        samples(put_tar(tmp_path / "0.tgz", mode="w:gz"))


def test_the_digest_covers_keys_and_images_only(tmp_path):
    def digest(members):
        return index_shard(only_shard(put_tar(tmp_path / "0.tar", members))).digest

    assert digest(numbered(2, cls=lambda n: n)) == digest(numbered(2, cls=lambda n: 7, txt=str))
    assert len({digest({"a.jpg": b"bc"}), digest({"ab.jpg": b"c"}), digest({"a.jpg": b"bd"})}) == 3


@pytest.mark.parametrize(
    "members", [{}, numbered(2, txt=str) | {"x.txt": b"y" * (2 << 20)}], ids=["empty", "full"]
)
def test_an_index_survives_its_file(tmp_path, members):
    index = index_shard(only_shard(put_tar(tmp_path / "0.tar", members)))
    write_index(index, tmp_path / "index")
    assert read_index(tmp_path / "index") == index
    assert len(index.table) == (2 if members else 0)


def test_a_last_member_may_end_in_zeros_where_its_format_allows(tmp_path):
    for last in ({"0.npy": bytes(30_000)}, {"1.jpg": picture() + bytes(4096)}):
        assert samples(put_tar(tmp_path / "0.tar", {"0.jpg": picture()} | last))[0].image == picture()

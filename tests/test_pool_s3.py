"""Against a real S3 server on loopback. Needs `rclone` on the PATH and the s3fs package."""

import traceback

import fsspec
import pytest
from pool_files import catalog, hub_images, numbered, picture, put, put_parquet, put_tar, samples, scan
from servers import KEY, SECRET, s3_server

from dataselect.errors import DataselectError, PendingShard
from dataselect.pool import reading


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder that is served as s3://bucket."""
    with s3_server(tmp_path, monkeypatch, cache="0s") as endpoint:
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
        )
        yield tmp_path / "bucket"


def test_s3_gives_what_the_disk_does(bucket):
    put_tar(bucket / "pool" / "0.tar", numbered(3, txt=str))
    put_tar(bucket / "pool" / "more" / "1.tgz", mode="w:gz")
    put_parquet(bucket / "pool" / "2.parquet", {"image": hub_images(3)})
    put(bucket / "pool" / "cats" / "a b.jpg", picture(width=300, height=300))
    for source in ("", "/pool", "/pool/*", "/pool/**/*.t*", "/pool/{0.tar,2.parquet}", "/pool/0.tar"):
        assert catalog(f"s3://bucket{source}") == catalog(f"{bucket}{source}")
    assert samples("s3://bucket/pool/") == samples(bucket / "pool")


def test_a_replaced_or_missing_object_is_noticed(bucket):
    put_tar(bucket / "0.tar", {"0.jpg": b"a"})
    pool = scan("s3://bucket/{0,1}.tar", allow_missing=True)
    assert (pool.root, pool.missing) == ("s3://bucket", ("s3://bucket/1.tar",))
    put_tar(bucket / "0.tar", {"0.jpg": b"b"})
    with pytest.raises(PendingShard):
        list(reading.read(pool.shards[0]))
    assert scan("s3://bucket/*.tar").shards[0].stamp != pool.shards[0].stamp


def test_a_wrong_secret_is_one_sentence_without_it(bucket):
    put_tar(bucket / "0.tar")
    fsspec.config.conf["s3"]["secret"] = "wrong-secret"
    with pytest.raises(DataselectError, match="cannot be read") as caught:
        scan("s3://bucket/{0,1}.tar", allow_missing=True)
    assert "wrong-secret" not in "".join(traceback.format_exception(caught.value))

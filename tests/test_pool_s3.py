"""Against a real S3 server on loopback. Needs `rclone` on the PATH and the s3fs package."""

import os
import re
import shutil
import subprocess
import traceback

import fsspec
import pytest
from pool_files import catalog, hub_images, numbered, picture, put, put_parquet, put_tar, samples, scan

from dataselect.errors import DataselectError, PendingShard
from dataselect.pool import reading

pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not installed")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder that is served as s3://bucket."""
    (tmp_path / "bucket").mkdir()
    command = [
        "rclone",
        "serve",
        "s3",
        tmp_path,
        "--addr",
        "127.0.0.1:0",
        "--auth-key",
        "test-key,test-secret",
    ]
    options = ["--dir-cache-time", "0s", "--config", os.devnull]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            settings = {
                "endpoint_url": next(filter(None, found))[0],
                "key": "test-key",
                "secret": "test-secret",
            }
            monkeypatch.setitem(fsspec.config.conf, "s3", settings)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
            yield tmp_path / "bucket"
        finally:
            server.kill()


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

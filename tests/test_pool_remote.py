import traceback
import uuid
from functools import partial

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pool_files import (
    catalog,
    hub_images,
    names,
    numbered,
    picture,
    put,
    put_parquet,
    put_tar,
    samples,
    scan,
    tar_bytes,
)
from servers import web_server

from dataselect.errors import BadShard, DataselectError, UsageError
from dataselect.pool import reading, remote, sources


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_WAITS", (0,) * 4)
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def upload(url, data):
    fsspec.filesystem("memory").pipe(url, data)


def test_a_store_is_listed_once_and_asked_about_no_shard(bucket, monkeypatch):
    for number in range(30):
        upload(f"{bucket}/pool/{number:02}.tar", tar_bytes({"a.jpg": b"%d" % number}))
    calls = []
    for method in ("ls", "info"):
        real = getattr(MemoryFileSystem, method)
        spy = lambda self, path, real=real, **options: calls.append(path) or real(self, path, **options)  # noqa: E731
        monkeypatch.setattr(MemoryFileSystem, method, spy)
    pool = scan(f"{bucket}/pool/{{00..29}}.tar")
    assert len(calls) == 1
    assert (pool.root, pool.shards) == (f"{bucket}/pool", scan(f"{bucket}/pool/*.tar").shards)
    assert [sample.image for sample in samples(f"{bucket}/pool/")] == [b"%d" % n for n in range(30)]
    assert sources.locate(pool.root, ["07.tar"]) == [pool.shards[7]]
    fsspec.filesystem("memory").rm(f"{bucket}/pool/07.tar")  # this store lists only when a file was created
    upload(f"{bucket}/pool/07.tar", tar_bytes({"a.jpg": b"x"}))
    assert set(pool.shards) - set(scan(*pool.sources).shards) == {pool.shards[7]}


def test_remote_folders_tables_and_class_names(bucket):
    upload(f"{bucket}/photos/a.jpg", picture())
    upload(f"{bucket}/labels.csv", b"file,label\na,1\n")
    upload(f"{bucket}/names.txt", b"cat\ndog\n")
    table, _ = catalog(f"{bucket}/photos", [f"{bucket}/labels.csv"], class_names=f"{bucket}/names.txt")
    assert (table["key"], table["label_name"]) == (["a.jpg"], ["dog"])


def test_one_pool_is_in_one_store(bucket, tmp_path):
    upload(f"{bucket}/0.tar", tar_bytes({}))
    with pytest.raises(UsageError, match="one store"):
        scan(bucket, put_tar(tmp_path / "0.tar"))
    with pytest.raises(DataselectError, match="check its protocol"):
        scan("no-such-protocol://pool/0.tar")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_http_gives_what_the_disk_does(server, tmp_path, monkeypatch, has_ranges):
    monkeypatch.setattr(remote, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(remote, "SKIP_BY_READING", 0)
    server.has_ranges = has_ranges
    put_tar(tmp_path / "pool" / "0.tar", numbered(5, txt=str))
    put_tar(tmp_path / "pool" / "1.tgz", numbered(5), mode="w:gz")
    put_parquet(tmp_path / "pool" / "2.parquet", {"image": hub_images(120)}, row_group_size=50)
    for pattern in ("pool", "pool/*", "pool/{0.tar,1.tgz,2.parquet}"):
        assert names(f"{server.url}/{pattern}") == ["0.tar", "1.tgz", "2.parquet"]
    for keys in (None, ["000003", "70"]):
        assert samples(f"{server.url}/pool/", keys) == samples(tmp_path / "pool", keys)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_read_outlasts_drops_stalls_and_503s(server, tmp_path, monkeypatch, has_ranges):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.3)
    path = put_tar(tmp_path / "0.tar", numbered(40))
    server.has_ranges, server.faults = has_ranges, ["drop", "busy", "stall"]
    assert samples(f"{server.url}/0.tar") == samples(path)
    assert not server.faults


def test_retries_are_bounded(server, tmp_path):
    put_tar(tmp_path / "0.tar")
    server.faults = ["busy"] * 20
    with pytest.raises(BadShard, match="503"):
        samples(f"{server.url}/0.tar")
    assert len(server.faults) == 15


def test_a_server_in_trouble_has_not_lost_its_shards(server, tmp_path):
    put_tar(tmp_path / "0.tar")
    assert scan(f"{server.url}/{{0,1}}.tar", allow_missing=True).missing == (f"{server.url}/1.tar",)
    server.status = 503
    with pytest.raises(DataselectError, match=r"cannot be read \(the server answered 503"):
        scan(f"{server.url}/{{0,1}}.tar", allow_missing=True)


def test_an_etag_tells_contents_of_one_size_apart(server, tmp_path):
    stamps = set()
    for content in (b"a", b"b"):
        put_tar(tmp_path / "0.tar", {"0.jpg": content})
        stamps.add(scan(f"{server.url}/0.tar").shards[0].stamp)
    assert len(stamps) == 2


def test_credentials_open_files_and_show_nowhere(server, tmp_path):
    put_tar(tmp_path / "pool" / "0.tar")
    put(tmp_path / "pool" / "1.tar", b"cut")
    source = server.url.replace("://", "://me:hunter2@") + "/pool/{0,1}.tar?token=hunter2"
    pool = scan(source)
    assert (pool.root, pool.sources) == (f"{server.url}/pool", (f"{server.url}/pool/{{0,1}}.tar",))
    assert pool.shards[0].url.endswith("/pool/0.tar?token=hunter2")
    assert len(list(reading.read(pool.shards[0]))) == 2
    shown = [repr(pool)]
    server.status = 403
    for action in (partial(scan, source), partial(list, reading.read(pool.shards[1]))):
        with pytest.raises(DataselectError, match="403") as caught:
            action()
        shown += traceback.format_exception(caught.value)
    assert "hunter2" not in "".join(shown)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("s3://id:p@ss@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("s3://AKIAID:se/cr+et@bucket/a.tar", "s3://bucket/a.tar"),
        ("failed: 'https://host/a.tar?sig=x&y=1' twice", "failed: 'https://host/a.tar' twice"),
        ("https://host/my pool/a.tar?sig=x", "https://host/my pool/a.tar"),
        ("az://box/a.tar?sv=1&sig=x", "az://box/a.tar"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("http://host:8000/a@2x.png", "http://host:8000/a@2x.png"),
        ("/data/me@work/a?.tar", "/data/me@work/a?.tar"),
    ],
)
def test_redact(text, clean):
    assert sources.redact(text) == clean

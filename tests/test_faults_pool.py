"""Pools that change under a nightly job, input past the limits, and work directories from the future."""

import json
import os
import resource
import shutil
import struct
import tarfile
import time
import zlib
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pool_files import put, tar_bytes
from processes import Fault, run
from running import patchwork, put_pool, put_shard
from whole_job import SAMPLES, SHARDS, contents

import dataselect
from dataselect import DataselectError

RANDOM = {"method": "random", "ratio": 0.5}  # needs no backbone


@pytest.fixture
def pool(tmp_path):
    return put_pool(tmp_path / "pool", SHARDS, samples=SAMPLES)


def names(path):
    table = dataselect.read_manifest(str(path)).table
    return list(zip(table["shard"].to_pylist(), table["key"].to_pylist(), strict=True))


def other_images(path):
    """Keeps the shard's keys."""
    with tarfile.open(path) as tar:
        members = {each.name: tar.extractfile(each).read() for each in tar}
    images = {name: patchwork(5000 + int(name[:5])) for name in members if name.endswith("png")}
    with path.open("r+b") as file:
        file.write(tar_bytes(members | images))
        file.truncate()


def test_a_replaced_shard_is_encoded_again_and_its_old_manifest_refused(job, tmp_path, pool):
    job.before("export", tmp_path)
    saved = next(tmp_path.glob("work/train-sae/*/sae.safetensors"))
    for work in ("work", "fresh"):
        dataselect.train_sae(pool, saved=saved, work=tmp_path / work)
    old = dataselect.rank(ratio=0.5).manifest
    other_images(pool / "001.tar")
    again = dataselect.rank(ratio=0.5)
    assert again.summary["shards_made"] == {"encode": 1}
    assert again.manifest.table == dataselect.rank(ratio=0.5, work=tmp_path / "fresh").manifest.table
    assert again.manifest.table != old.table
    with pytest.raises(DataselectError, match=r"001\.tar holds other images"):
        dataselect.filter(within=old, output=f"{tmp_path}/new/")


def swap_files(folder):
    for path in folder.iterdir():
        path.write_bytes(patchwork(5000 + int(path.stem)))


@pytest.mark.parametrize("kind", ["tar", "folder"])
def test_nothing_is_kept_from_a_shard_that_changes_while_it_is_encoded(job, tmp_path, kind):
    """Or its rows would stand for the old images once those are put back."""
    pool, saved = tmp_path / "pool", next(job.finished.glob("work/train-sae/*/sae.safetensors"))
    if kind == "tar":
        change = partial(other_images, put_shard(pool, 0, samples=24))
    else:
        for number in range(24):
            put(pool / f"{number}.png", patchwork(number))
        change = partial(swap_files, pool)
    shutil.copytree(pool, tmp_path / "backup")
    for work in ("work", "fresh"):
        dataselect.train_sae(pool, saved=saved, work=tmp_path / work)
    failed = run(tmp_path, "encode", "--workers", 1, fault=Fault("encode", change, 5), code=1)
    assert "is still being written" in failed.stderr
    shutil.copytree(tmp_path / "backup", pool, dirs_exist_ok=True)
    assert dataselect.rank().manifest.table == dataselect.rank(work=tmp_path / "fresh").manifest.table


def test_other_samples_under_the_same_size_and_time_are_noticed(tmp_path, pool):
    dataselect.filter(pool)
    before = (pool / "001.tar").stat()
    put_shard(tmp_path, 9, samples=SAMPLES).replace(pool / "001.tar")
    os.utime(pool / "001.tar", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataselectError, match=r"001\.tar has other samples"):
        dataselect.rank(**RANDOM)


def test_a_growing_shard_fails_or_waits_and_is_taken_once_whole(tmp_path, pool):
    for path in pool.iterdir():
        os.utime(path, (time.time() - 3600,) * 2)
    nightly = partial(dataselect.rank, pool, **RANDOM, output=tmp_path / "k.csv", keep=tmp_path / "k.csv")
    nightly()
    first, whole = names(tmp_path / "k.csv"), put_shard(pool, SHARDS, samples=SAMPLES).read_bytes()
    put(pool / "004.tar", whole[: len(whole) // 2])
    with pytest.raises(DataselectError, match=r"004\.tar cannot be read.*--max-bad-shards 1"):
        nightly()
    assert nightly(min_age=600).summary["pending_shards"] == ["004.tar"]
    assert list(nightly(max_bad_shards=1).summary["bad_shards"]) == ["004.tar"]
    assert names(tmp_path / "k.csv") == first
    put(pool / "004.tar", whole)
    assert nightly().summary["kept"] == 20
    assert names(tmp_path / "k.csv")[:16] == first


def test_keep_loses_nothing_to_a_shard_that_is_pending_for_a_night(tmp_path, pool):
    dataselect.rank(pool, **RANDOM, output=(kept := tmp_path / "k.csv"))
    first = names(kept)
    for name in ("000.tar", "001.tar", "002.tar"):
        os.utime(pool / name, (time.time() - 3600,) * 2)
    with pytest.raises(DataselectError, match=r"--keep has samples in 003\.tar"):
        dataselect.rank(pool, **RANDOM, output=kept, keep=kept, min_age=600)
    assert names(kept) == first


@pytest.mark.parametrize("spelling", ["folder", "glob", "braces", "expanded by a shell", "remembered"])
def test_a_vanished_shard_needs_permission(tmp_path, pool, spelling):
    def source():
        spellings = {"glob": f"{pool}/*.tar", "braces": f"{pool}/{{000..003}}.tar", "folder": pool}
        return (spellings | {"expanded by a shell": sorted(pool.iterdir()), "remembered": ()})[spelling]

    dataselect.filter(source() or pool, output=(kept := tmp_path / "k.csv"))
    (pool / "002.tar").unlink()
    for _ in range(2):  # failing does not make it forget
        with pytest.raises(DataselectError, match=r"002\.tar.*--allow-missing"):
            dataselect.filter(source(), output=kept)
    assert len(names(kept)) == 32
    assert dataselect.filter(source(), output=kept, allow_missing=True).summary["kept"] == 24


def test_fewer_shards_may_be_asked_for_but_a_smaller_pool_is_mentioned(tmp_path, pool):
    dataselect.filter(sorted(pool.iterdir()))
    assert "8 samples fewer than last time" in run(tmp_path, "filter", *sorted(pool.iterdir())[1:]).stderr


def test_an_unmounted_pool_fails_whatever_is_allowed(tmp_path, pool):
    dataselect.filter(pool)
    shutil.rmtree(pool), pool.mkdir()
    with pytest.raises(DataselectError, match="matches no"):
        dataselect.filter(allow_missing=True)


def test_a_moved_pool_keeps_its_sae_its_concepts_and_its_manifests(job, tmp_path, pool):
    dataselect.train_sae(pool, saved=next(job.finished.glob("work/train-sae/*/sae.safetensors")))
    old = dataselect.rank(ratio=0.5).manifest
    shutil.copytree(pool, moved := tmp_path / "elsewhere", copy_function=shutil.copy), shutil.rmtree(pool)
    with pytest.raises(DataselectError, match="matches no"):
        dataselect.rank(ratio=0.5)
    again = dataselect.rank(moved, ratio=0.5)
    assert (again.summary["made"], again.manifest.table) == ({}, old.table)
    assert dataselect.filter(moved, within=old).summary["kept"] == 16


def test_a_bad_shard_of_a_side_pool_is_never_left_out(tmp_path, pool):
    from dataselect.stages.run import open_run

    put(put_pool(tmp_path / "test", 2, samples=2) / "001.tar", b"cut off")
    with (
        open_run("evaluate", pool, {"max_bad_shards": 5}) as opened,
        pytest.raises(DataselectError, match=r"001\.tar cannot be read"),
    ):
        opened.beside(tmp_path / "test")


def huge_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1 << 20))) + chunk(b"IEND", b"")


def put_sparse_tar(path, name, size, is_whole=True):
    """A member of zeros that take no disk, and then a good sample."""
    info = tarfile.TarInfo(name)
    info.size = size
    with path.open("wb") as file:
        file.write(info.tobuf())
        if is_whole:
            file.seek(size, os.SEEK_CUR)
        file.write(tar_bytes({"good.png": patchwork(7)}).rstrip(b"\0"))
        file.write(bytes(-file.tell() % 512 + 1024))


def two_gigabytes():
    """Libraries reserve addresses that they never use, so those are not counted."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    reserved, used = (int(status[name].split()[0]) << 10 for name in ("VmData", "VmRSS"))
    resource.setrlimit(resource.RLIMIT_DATA, (reserved - used + (2 << 30),) * 2)


def test_input_past_the_limits_is_refused_under_a_memory_cap(job, tmp_path, pool):
    put(pool / "huge image.tar", tar_bytes({"a.png": huge_png(60_000), "good.png": patchwork(5)}))
    put_sparse_tar(pool / "holds 100 GB.tar", "a.jpg", 100 << 30)
    put_sparse_tar(pool / "claims 100 GB.tar", "a.jpg", 100 << 30, is_whole=False)
    put_sparse_tar(pool / "caption.tar", "a.txt", 1 << 30)
    for number in range(30):
        put(pool / "folder" / f"{number}.png", patchwork(number))
    os.truncate(put(pool / "folder" / "0.txt", ""), 1 << 30)
    long = pa.table({"image": [patchwork(1), patchwork(2)], "caption": ["a" * (8 << 20), "a cat"]})
    pq.write_table(long, pool / "table.parquet")
    capped = partial(run, tmp_path, setup=two_gigabytes)
    capped("train-sae", pool, "--max-bad-shards", 1, "--from", *job.finished.glob("work/train-sae/*/sae.*"))
    summary = json.loads(capped("rank", "--max-bad-shards", 1, "--workers", 2, "--json").stdout)
    assert (summary["kept"], list(summary["bad_shards"])) == (32 + 3 + 29 + 1, ["claims 100 GB.tar"])
    rejects = {each["shard"]: each["reason"] for each in dataselect.status().summary["pools"][0]["rejects"]}
    assert rejects.keys() == {
        "huge image.tar",
        "holds 100 GB.tar",
        "caption.tar",
        "table.parquet",
        "folder",
    }
    assert all("limit" in reason for reason in rejects.values()), rejects


@pytest.mark.parametrize("command", ["rank", "filter", "status", "clean --all"])
def test_a_work_directory_of_a_newer_format_is_refused_and_untouched(job, tmp_path, command):
    def state():
        paths = (tmp_path / "work").rglob("*")
        return {path: (path.stat().st_mtime_ns, path.is_file() and contents(path)) for path in paths}

    put(job.before("rank", tmp_path) / "work" / "dataselect-work.json", '{"format": 2}')
    before = state()
    failed = run(tmp_path, *command.split(), code=1)
    assert f"{tmp_path / 'work'} has format 2 and this release reads up to 1" in failed.stderr
    assert state() == before

"""Whole runs on pools with little in them, or with very many shards."""

import json
import os
import resource

from pool_files import put, put_tar, tar_bytes
from processes import run
from running import patchwork, put_shard

import dataselect

MANY = int(os.environ.get("DATASELECT_MANY_SHARDS", 300))


def test_what_is_empty_or_missing_is_counted_and_the_rest_goes_on(tmp_path, backbone):
    put_tar(tmp_path / "pool" / "0.tar", {})
    members = {f"{number}.png": patchwork(number) for number in range(3)}
    put_tar(tmp_path / "pool" / "1.tar", members | {"0.txt": b"a cat", "1.txt": b"", "9.txt": b"no image"})
    filtered = run(tmp_path, "filter", "pool", "--where", "caption <> ''", "--json")
    assert "Empty: 1 shard." in filtered.stderr
    summary = json.loads(filtered.stdout)
    assert (summary["kept"], summary["dropped"]["without an image"], sum(summary["dropped"].values())) == (
        1,
        1,
        3,
    )
    assert sorted(dataselect.rank(backbone=backbone).manifest.table["key"].to_pylist()) == ["0", "1", "2"]


def test_a_class_of_one_is_kept(tmp_path, backbone):
    put_shard(tmp_path / "pool", 0, samples=20)
    put_tar(tmp_path / "pool" / "1.tar", {"alone.png": patchwork(99), "alone.cls": b"7"})
    kept = dataselect.rank(tmp_path / "pool", backbone=backbone, count=5).manifest
    assert sorted(kept.table["label"].to_pylist()) == [0, 1, 2, 3, 7]


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))


def test_more_shards_than_files_may_be_open(tmp_path):
    """`DATASELECT_MANY_SHARDS=100000` tries as many as a pool may have."""
    image = patchwork(0)
    for number in range(MANY):
        put(tmp_path / "pool" / f"{number:06}.tar", tar_bytes({f"{number}.png": image}))
    arguments = ["rank", "pool", "--method", "random", "--ratio", 0.5, "--workers", 4, "--json"]
    summary = json.loads(run(tmp_path, *arguments, setup=few_files).stdout)
    assert (summary["shards"], summary["kept"]) == (MANY, MANY // 2)

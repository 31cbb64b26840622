import errno
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from braceexpand import braceexpand
from PIL import Image
from pool_files import put_parquet

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests import export, spools, staging
from dataselect.manifests.formats import Export, check_output, read_manifest, write_manifest
from dataselect.manifests.model import Manifest, ShardMark
from dataselect.manifests.subset import open_subset
from dataselect.pool.catalog import write_catalog
from dataselect.pool.class_names import read_class_names
from dataselect.pool.index import index_shard, write_index
from dataselect.pool.model import Annotations
from dataselect.pool.sources import scan

KEYS = ["000012", "../x", "a/b", "=1+1", "é" * 80, *map(str, range(15))]


def jpeg(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for key, members in samples.items():
            for field, data in members.items():
                header = tarfile.TarInfo(f"{key}.{field}")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))


def read_shards(pattern):
    """By the standard library alone: {(shard, key): members}."""
    samples = {}
    for url in braceexpand(pattern):
        with fsspec.open(url) as file, tarfile.open(fileobj=file) as tar:
            for member in tar:
                key, field = member.name.split(".", 1)
                samples.setdefault((url.rpartition("/")[2], key), {})[field] = tar.extractfile(member).read()
    return samples


def whole(root, **annotations):
    """The manifest of a whole pool, and the `Export` that a command would give."""
    pool, indexes, marks = scan([str(root)]), [], {}
    for number, shard in enumerate(pool.shards):
        index = index_shard(shard)
        write_index(index, path := root.parent / f"{number}.index")
        indexes.append((shard, path))
        marks[shard.unit] = ShardMark.of(shard, index.digest)
    write_catalog(indexes, Annotations(**annotations), catalog := root.parent / "catalog")
    table = pq.read_table(catalog)
    table = table.select([name for name in ("shard", "key", "label") if name in table.column_names])
    return Manifest(table, pool.root, pool.sources, {}, marks), Export(16, 0, pool.shards, catalog)


def names_of(manifest):
    return [(row["shard"], row["key"]) for row in manifest.table.to_pylist()]


@pytest.fixture
def originals(tmp_path):
    samples = {}
    for shard in range(4):
        content = {
            key: {"jpg": jpeg((shard, n)), "txt": f" photo {n}\n".encode(), "cls": b"0%d" % shard, "a.b": b""}
            for n, key in enumerate(KEYS)
        }
        write_tar(tmp_path / f"pool/{shard}.tar", content)
        samples |= {(f"{shard}.tar", key): members for key, members in content.items()}
    return samples


@pytest.fixture
def picked(tmp_path, originals):
    manifest, options = whole(tmp_path / "pool")
    return replace(
        manifest, table=manifest.table.take(np.random.default_rng(0).permutation(80)[:50])
    ), options


@pytest.fixture(params=["local", "remote"])
def out(request, tmp_path):
    return f"{tmp_path}/out/" if request.param == "local" else f"memory://{tmp_path.name}/out/"


@pytest.fixture
def old_webdataset():
    """The environment of a process with webdataset 0.2.86, the last that open_clip's trainer works with."""
    if not (folder := Path(sys.prefix, "webdataset-0.2")).exists():
        pytest.skip("`make test` installs webdataset 0.2.86 beside the current one")
    return {**os.environ, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


def contents(folder):
    storage, path = fsspec.url_to_fs(folder)
    return {name[len(path) :].strip("/"): storage.cat_file(name) for name in storage.find(path)}


def test_payloads_are_untouched_and_the_map_leads_back(originals, picked, out, monkeypatch):
    monkeypatch.setattr(spools, "BUFFER", 10_000)
    pattern = write_manifest(picked[0], out, picked[1])
    assert pattern == out + "{00000..00003}.tar"
    samples, files = read_shards(pattern), contents(out)
    as_text = pyarrow.csv.ConvertOptions(column_types={"new_key": pa.string()})
    new = pyarrow.csv.read_csv(io.BytesIO(files["keys.csv"]), convert_options=as_text).to_pylist()
    old = names_of(read_manifest(out + "keys.csv"))
    assert old == names_of(picked[0])
    assert [key for _, key in samples] == [f"{number:09}" for number in range(50)]
    assert [samples[row["new_shard"], row["new_key"]] for row in new] == [originals[name] for name in old]
    assert json.loads(files["sizes.json"]) == {
        "00000.tar": 16,
        "00001.tar": 16,
        "00002.tar": 16,
        "00003.tar": 2,
    }


def test_the_shuffle_mixes_shards_and_follows_the_seed(tmp_path, originals):
    manifest, options = whole(tmp_path / "pool")
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        pattern = write_manifest(manifest, f"{tmp_path}/{name}/", replace(options, seed=seed))
    assert contents(f"{tmp_path}/a") == contents(f"{tmp_path}/b")
    assert contents(f"{tmp_path}/a")["00000.tar"] != contents(f"{tmp_path}/c")["00000.tar"]
    sources = [members["cls"] for members in read_shards(pattern).values()]
    assert np.mean([a != b for a, b in pairwise(sources)]) > 0.6  # 0.76 if uniform


@pytest.mark.parametrize("name", ["0.jpg", "z" * 100, "z" * 101, "0.é"])
@pytest.mark.parametrize("size", [0, 1, 123_456, 8**11 - 1, 8**11])
def test_headers_are_tarfiles(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    assert spools.header(name, size) == info.tobuf()


def test_memory_does_not_grow_with_the_payload(tmp_path, monkeypatch):
    write_tar(tmp_path / "pool/0.tar", {str(n): {"jpg": b"x" * 200_000} for n in range(100)})
    manifest, options = whole(tmp_path / "pool")
    write_manifest(manifest.head(1), f"{tmp_path}/out/", options)  # imports
    monkeypatch.setattr(spools, "BUFFER", 1_000_000)
    tracemalloc.start()
    write_manifest(manifest, f"{tmp_path}/out/", replace(options, shard_size=100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000  # of 20 MB


def test_a_new_export_replaces_the_old_one_whole(tmp_path, picked, out):
    write_manifest(picked[0], out, picked[1])
    assert write_manifest(picked[0].head(3), out) == out + "{00000..00000}.tar"
    assert sorted(contents(out)) == ["00000.tar", "dataselect.json", "keys.csv", "sizes.json"]
    assert [shard.name for shard in scan([out]).shards] == ["00000.tar"]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("fault", ["truncated", "full"])
def test_a_failed_export_leaves_the_old_one(tmp_path, picked, out, fault, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_manifest(picked[0].head(20), out, picked[1])
    before = contents(out)
    if fault == "truncated":
        os.truncate(tmp_path / "pool/3.tar", 5000)
    else:
        monkeypatch.setattr(export, "_add_keys", fill)
    with pytest.raises(DataselectError, match=r"3\.tar cannot be read|free some space"):
        write_manifest(picked[0], out)
    assert contents(out) == before
    assert not list(tmp_path.glob(".*"))


def test_what_a_killed_export_left_is_deleted_but_not_a_running_ones(tmp_path, picked):
    dead = tmp_path / f"{staging.STAGING}dead"
    dead.mkdir()
    (dead / "lock").touch()
    with staging.staged(f"{tmp_path}/other/", None) as running:
        write_manifest(picked[0], f"{tmp_path}/out/")
        assert list(tmp_path.glob(".*")) == [running.scratch]


@pytest.mark.parametrize("name", ["notes.txt", "00009.tar", "dataselect.json", "folder/file"])
@pytest.mark.parametrize("after_export", [False, True])
def test_files_of_others_are_never_deleted(picked, out, name, after_export):
    if after_export:
        write_manifest(picked[0], out)
    with fsspec.open(out + name, "wb") as file:
        file.write(b"mine")
    before = contents(out)
    with pytest.raises(DataselectError, match="which an export did not write"):
        write_manifest(picked[0], out)
    assert contents(out) == before


def test_the_pool_is_never_written_to(tmp_path, originals):
    (tmp_path / "link").symlink_to(tmp_path / "pool")
    for name in ("pool/", "pool/sub/", "link/sub/"):
        with pytest.raises(DataselectError, match="inside the pool"):
            check_output(f"{tmp_path}/{name}", str(tmp_path / "pool"))
    check_output(f"{tmp_path}/pool2/", str(tmp_path / "pool"))


def test_rows_that_are_not_in_the_pool_fail_an_export(tmp_path, originals):
    manifest = Manifest(pa.table({"shard": ["0.tar"] * 2, "key": ["1", "gone"]}), str(tmp_path / "pool"))
    with pytest.raises(DataselectError, match="lacks 1 row"):
        write_manifest(manifest, f"{tmp_path}/out/")


def test_joined_labels_and_captions_reach_the_shards(tmp_path):
    samples = {"a": {"jpg": jpeg(0), "cls": b"5", "txt": b"old"}, "b": {"jpg": jpeg(1), "cls": b"6"}}
    write_tar(tmp_path / "pool/0.tar", samples)
    (tmp_path / "meta.csv").write_text("key,fixed,better\na,2,new\nb,,second\n")
    joined = {"metadata": (str(tmp_path / "meta.csv"),), "on": "key", "label": "fixed", "caption": "better"}
    manifest, options = whole(tmp_path / "pool", **joined)
    written = list(read_shards(write_manifest(manifest, f"{tmp_path}/out/", options)).values())
    assert {
        "jpg": jpeg(0),
        "cls": b"2",
        "txt": b"new",
        "original.cls": b"5",
        "original.txt": b"old",
    } in written
    assert {"jpg": jpeg(1), "txt": b"second", "original.cls": b"6"} in written


def test_folders_get_the_class_numbers_of_the_whole_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("dataselect.pool.folders.PART_IMAGES", 3)
    for number, name in enumerate(["ant", "bee", "cat"]):
        (tmp_path / "pool" / name).mkdir(parents=True)
        for image in range(8):
            (tmp_path / "pool" / name / f"a.{image}.jpg").write_bytes(jpeg((number, image)))
    manifest, options = whole(tmp_path / "pool")
    cats = replace(manifest, table=manifest.table.slice(16))
    written = read_shards(write_manifest(cats, f"{tmp_path}/out/", options)).values()
    assert {(sample["jpg"], sample["cls"]) for sample in written} == {(jpeg((2, n)), b"2") for n in range(8)}
    assert (tmp_path / "out/classes.txt").read_text() == "ant\nbee\ncat\n"
    assert [sample["label.txt"] for sample in open_subset(cats)] == [b"cat"] * 8


@pytest.mark.parametrize(
    ("labels", "names"),
    [([0, 1, 2], ["ant", "bee", "cat"]), ([0, 2, 2], ["ant", "bee", "cat"]), ([0, 1], ["1 euro", "2 euro"])],
)
def test_the_names_of_numbered_classes_go_with_the_shards(tmp_path, labels, names):
    columns = {"image": [jpeg(n) for n in range(len(labels))], "label": labels}
    put_parquet(tmp_path / "pool/0.parquet", columns, names={"label": names})
    manifest, options = whole(tmp_path / "pool")
    write_manifest(manifest, f"{tmp_path}/out/", options)
    assert read_class_names(f"{tmp_path}/out/classes.txt") == {str(label): names[label] for label in labels}


def test_open_clip_trains_on_an_export_of_parquet(tmp_path, old_webdataset):
    (tmp_path / "pool").mkdir()
    rows = {"image": [jpeg(n) for n in range(32)], "alt": [f"photo number {n}" for n in range(32)]}
    pq.write_table(pa.table(rows), tmp_path / "pool/0.parquet")
    manifest, options = whole(tmp_path / "pool", caption="alt")
    pattern = write_manifest(manifest, f"{tmp_path}/out/", options)
    written = {(sample["jpg"], sample["txt"].decode()) for sample in read_shards(pattern).values()}
    assert written == set(zip(*rows.values(), strict=True))

    vision = {"image_size": 32, "patch_size": 16, "layers": 1, "width": 64}
    model = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": {"width": 8, "heads": 1, "layers": 1}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
    command = [sys.executable, "-m", "open_clip_train.main", "--model", f"local-dir:{tmp_path}"]
    command += ["--train-data", pattern, "--logs", str(tmp_path / "logs"), "--name", "run"]
    command += [
        "--dataset-type",
        "webdataset",
        "--batch-size",
        "8",
        "--epochs",
        "1",
        "--workers",
        "1",
        "--warmup",
        "1",
    ]
    command += ["--device", "cpu", "--precision", "fp32", "--log-every-n-steps", "1"]
    run = subprocess.run(command, capture_output=True, text=True, env=old_webdataset)
    assert run.returncode == 0, run.stderr
    assert "[32/32 (100%)]" in run.stdout + run.stderr  # the 32 is read from sizes.json
    assert (tmp_path / "logs/run/checkpoints/epoch_1.pt").exists()


def streamed(samples):
    return sorted((sample["__url__"].rpartition("/")[2], sample["__key__"]) for sample in samples)


def test_open_subset_gives_the_original_samples(tmp_path, originals, picked):
    samples = list(open_subset(write_manifest(picked[0], str(tmp_path / "m.parquet"))))
    assert streamed(samples) == sorted(names_of(picked[0]))
    for sample in samples:
        name = sample.pop("__url__").rpartition("/")[2], sample.pop("__key__")
        assert sample == originals[name]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [2, 5])
def test_open_subset_under_a_dataloader(picked, workers):
    from torch.utils.data import DataLoader

    dataset = pickle.loads(pickle.dumps(open_subset(picked[0], shardshuffle=True)))  # as spawning does
    loader = DataLoader(dataset.shuffle(10), batch_size=None, num_workers=workers)
    assert streamed(loader) == sorted(names_of(picked[0]))


def test_open_subset_with_the_old_webdataset(tmp_path, picked, old_webdataset):
    script = """
import sys, webdataset
from dataselect.manifests.subset import open_subset
pairs = open_subset(sys.argv[1], shardshuffle=True).decode("pil").to_tuple("__url__", "__key__", "jpg")
found = [(url, key) for url, key, image in webdataset.WebLoader(pairs, batch_size=None, num_workers=2)]
print("webdataset-0.2" in webdataset.__file__, len(found), len(set(found)))
"""
    command = [sys.executable, "-c", script, write_manifest(picked[0], str(tmp_path / "m.parquet"))]
    assert subprocess.check_output(command, text=True, env=old_webdataset) == "True 50 50\n"


def test_open_subset_splits_over_ranks(picked, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    parts = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        parts.append(streamed(open_subset(picked[0], shardshuffle=True)))
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(names_of(picked[0]))


def test_open_subset_takes_webdatasets_own_steps(picked):
    images, labels = next(iter(open_subset(picked[0]).decode("rgb8").to_tuple("jpg", "cls").batched(4)))
    assert (images.shape, labels.tolist()) == ((4, 32, 32, 3), [0] * 4)


def test_a_copied_pool_opens_and_a_replaced_shard_does_not(tmp_path, picked):
    copy = shutil.copytree(tmp_path / "pool", tmp_path / "copy [1]", copy_function=shutil.copy)
    assert len(list(open_subset(picked[0], copy))) == 50
    shutil.copy(copy / "0.tar", copy / "1.tar")
    with pytest.raises(DataselectError, match=r"1\.tar holds other images"):
        list(open_subset(picked[0], copy))
    (copy / "1.tar").unlink()
    with pytest.raises(DataselectError, match=r"1\.tar is not in"):
        open_subset(picked[0], copy)


def test_open_subset_of_a_text_manifest(tmp_path, originals):
    (path := tmp_path / "m.csv").write_text("shard,key\n0.tar,gone\n1.tar,000012\n")
    with pytest.raises(UsageError, match="`root`"):
        open_subset(path)
    with pytest.warns(match=r"Not in 0\.tar: 1 row"):
        assert streamed(open_subset(path, tmp_path / "pool")) == [("1.tar", "000012")]
        with pytest.raises(DataselectError, match="none of the manifest's keys"):
            list(open_subset(read_manifest(str(path)).head(1), tmp_path / "pool"))

"""The main job, from shards to a manifest, with a tiny backbone."""

import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from pool_files import put_tar, tar_bytes
from running import CLASSES, cli, patchwork, put_pool, put_shard

import dataselect
from dataselect import DataselectError, UsageError

EVERYTHING = ["extract", "train-sae", "encode", "build-graph", "rank"]


@pytest.fixture(scope="module")
def ranked(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("ranked")
    put_pool(folder / "pool")
    return folder, dataselect.rank(folder / "pool", backbone=backbone, work=folder / "work")


@pytest.fixture
def pool(ranked, tmp_path, monkeypatch):
    """A pool of the test's own that has been ranked. Copied shards are known by their contents."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ranked[0], tmp_path, dirs_exist_ok=True)
    memory = next((tmp_path / "work/pools").iterdir())
    record = json.loads((memory / "pool.json").read_text())
    (memory / "pool.json").write_text(json.dumps({**record, "root": str(tmp_path / "moved away")}))
    assert made(dataselect.rank("pool")) == []
    shutil.rmtree(memory)
    return tmp_path / "pool"


def names(outcome):
    return list(zip(*outcome.manifest.table.select(["shard", "key"]).to_pydict().values(), strict=True))


def made(outcome):
    return list(outcome.summary["made"])


def states():
    return {stage["stage"]: stage["state"] for stage in dataselect.status().summary["pools"][0]["stages"]}


def test_one_command_makes_every_stage(ranked):
    assert made(ranked[1]) == EVERYTHING
    assert len(set(names(ranked[1]))) == 120
    assert set(ranked[1].manifest.table["label"].to_pylist()[:CLASSES]) == set(range(CLASSES))


def test_step_by_step_on_one_worker_gives_the_same_ranking(ranked, backbone):
    dataselect.extract(ranked[0] / "pool", backbone=backbone, workers=1)
    for stage in (dataselect.train_sae, dataselect.encode, dataselect.build_graph):
        assert len(made(stage(workers=1, no_build=True))) == 1
    assert dataselect.rank(workers=1, no_build=True).manifest.table == ranked[1].manifest.table


def test_another_ratio_is_a_prefix_and_makes_nothing(pool, ranked):
    cut = dataselect.rank(ratio=0.29)
    assert made(cut) == []
    assert names(cut) == names(ranked[1])[:34]


@pytest.mark.parametrize("command", ["--help", "rank --help", "status", "rank --ratio 0.1 -o keep.parquet"])
def test_quick_commands_import_nothing_heavy(pool, command):
    run = [sys.executable, "-X", "importtime", "-m", "dataselect_cli", *command.split()]
    imports = subprocess.run(run, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "numba", "pandas", "duckdb", "sklearn"}


def test_stdout_is_the_path_the_rows_or_the_summary(pool):
    assert cli("rank", "--count", 5, "-o", "keep.csv").stdout == f"{pool.parent / 'keep.csv'}\n"
    rows = cli("rank", "--count", 5, "-o", "-", "--quiet")
    assert (len(rows.stdout.splitlines()), rows.stderr) == (6, "")
    assert json.loads(cli("rank", "--count", 5, "--json").stdout)["kept"] == 5


def test_an_added_shard_is_the_only_one_encoded(pool):
    before = {path: path.stat().st_mtime_ns for path in pool.parent.glob("work/encode/*/part-*")}
    put_shard(pool, 3)
    assert dataselect.status().summary["pools"][0]["unread"] == ["003.tar"]
    assert list(states().values()) == ["done", "done", "partial", "stale", "stale"]
    again = dataselect.rank()
    assert made(again) == ["encode", "build-graph", "rank"]
    assert again.summary["shards_made"] == {"encode": 1}
    assert len(before) == 3 and before == {path: path.stat().st_mtime_ns for path in before}
    assert len(again.manifest) == 160 and set(states().values()) == {"done"}


def test_a_cut_names_a_renamed_shard_as_it_is_now(pool, ranked):
    (pool / "002.tar").rename(pool / "002-new.tar")
    expected = [(shard.replace("002", "002-new"), key) for shard, key in names(ranked[1])]
    assert names(dataselect.rank("pool", ratio=0.5, allow_missing=True)) == expected[:60]


def test_new_labels_repeat_no_encoding(pool):
    put_pool(pool, labels=False)
    assert made(dataselect.rank()) == ["build-graph", "rank"]


def test_a_changed_setting_is_named_and_kept(pool):
    assert made(dataselect.train_sae(k=4)) == ["train-sae"]
    assert (states()["encode"], states()["rank"]) == ("stale", "stale")
    plan = dataselect.rank(dry_run=True).summary["plan"]
    assert [(step["stage"], step["why"]) for step in plan[:1]] == [("encode", "the SAE changed")]
    with pytest.raises(DataselectError, match="lacks the results of encode"):
        dataselect.rank(no_build=True)
    assert dataselect.rank().manifest.recipe["train-sae"]["k"] == 4


def test_the_paper_preset_holds_for_one_run(pool, ranked):
    assert names(dataselect.rank(preset="paper")) != names(ranked[1])
    assert names(dataselect.rank()) == names(ranked[1])


def test_within_exclude_and_keep(pool):
    half = dataselect.rank(method="random", count=60)
    inside, outside = dataselect.rank(within=half.path), dataselect.rank(exclude=half.path)
    assert set(names(inside)) == set(names(half))
    assert len(outside.manifest) == 60 and not set(names(outside)) & set(names(half))
    assert names(dataselect.rank(keep=half.path, count=70))[:60] == names(half)


def test_a_saved_sae_serves_another_pool_and_none_is_inherited(pool):
    dataselect.train_sae(output="mine.safetensors")
    other = put_shard(pool.with_name("other"), 7)
    assert [step["stage"] for step in dataselect.rank(other, dry_run=True).summary["plan"]] == EVERYTHING
    dataselect.train_sae(other, saved="mine.safetensors")
    assert made(dataselect.rank(other)) == ["encode", "build-graph", "rank"]


def test_temporary_disk_goes_by_the_stored_rows_and_not_by_a_guess(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("dataselect.work.plan.LARGEST_IN_MEMORY", 0)
    stored = sum(path.stat().st_size for path in (tmp_path / "work/encode").glob("*/*"))
    (step,) = dataselect.rank(beta=0.1, dry_run=True).summary["plan"]
    assert step["temporary_bytes"] == int(1.5 * stored)


def test_a_dry_run_writes_nothing(tmp_path):
    done = cli("rank", put_pool(tmp_path / "pool"), "--dry-run")
    assert done.stdout == "" and all(stage in done.stderr for stage in EVERYTHING)
    assert not (tmp_path / "work").exists()


def test_a_corrupt_image_is_left_out_and_listed(pool):
    put_tar(pool / "003.tar", {"a.png": patchwork(500), "a.cls": b"0", "b.png": b"no picture", "b.cls": b"1"})
    outcome = dataselect.rank()
    assert (len(outcome.manifest), outcome.summary["rejected"]) == (121, 1)
    assert "003.tar b: the image is in no known format" in cli("status").stdout


def cut_a_shard(pool):
    (pool / "003.tar").write_bytes(tar_bytes({"a.png": patchwork(0), "b.png": patchwork(1)})[:2300])


@pytest.mark.parametrize(
    ("damage", "arguments", "code", "cause"),
    [
        (cut_a_shard, ["--ratio", "0.3"], 1, "003.tar"),
        (None, ["nothing/*.tar", "--ratio", "0.3"], 1, "nothing/*.tar"),
        (None, ["--ratio", "30"], 2, "--ratio"),
        (None, ["--ratio", "0.001"], 1, "--ratio"),
        (None, ["--method", "best"], 2, "--method"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_the_old_manifest(pool, damage, arguments, code, cause):
    old = dataselect.rank(count=7, output="keep.parquet").manifest.table
    if damage:
        damage(pool)
    failed = cli("rank", *arguments, "-o", "keep.parquet", "--quiet", code=code)
    assert failed.stdout == "" and failed.stderr.count("\n") == 1 and cause in failed.stderr
    assert pq.read_table("keep.parquet")["key"] == old["key"]


def test_an_unknown_backbone_is_wrong_usage(pool):
    with pytest.raises(UsageError, match="no model or folder named dino-v9"):
        dataselect.rank(backbone="dino-v9")
    assert made(dataselect.rank()) == []


@pytest.mark.parametrize("images", [[patchwork(0)], [patchwork(0)] * 12], ids=["one", "identical"])
def test_degenerate_pools_are_ranked(tmp_path, backbone, images):
    put_tar(tmp_path / "0.tar", {f"{row}.png": image for row, image in enumerate(images)})
    assert len(set(names(dataselect.rank(tmp_path / "0.tar", backbone=backbone)))) == len(images)


def test_clean_keeps_what_the_last_runs_use(pool):
    dataselect.train_sae(k=4)
    ranking = dataselect.rank()
    own = pool.parent / "work/notes" / ("a" * 24)
    own.mkdir(parents=True)
    preview = dataselect.clean(dry_run=True).summary["freed"]
    assert {"train-sae", "encode", "rank"} <= preview.keys()
    assert dataselect.status().summary["unused"] == sum(preview.values())
    assert dataselect.clean().summary["freed"] == preview
    assert dataselect.clean().summary["freed"] == {} and own.exists()
    again = dataselect.rank()
    assert (made(again), again.path) == ([], ranking.path)


def test_cleaned_tokens_are_made_again_only_for_a_new_sae(pool, backbone):
    expected = dataselect.train_sae(k=4).summary["sae"]
    dataselect.train_sae()
    assert "tokens" in dataselect.clean(tokens=True).summary["freed"]
    assert made(dataselect.rank()) == []
    dataselect.extract(backbone=backbone, tokens=800)  # some of each shard's tokens are back
    assert made(dataselect.extract(backbone=backbone)) == ["extract"]
    assert dataselect.train_sae(k=4).summary["sae"] == expected


def test_clean_all_forgets_everything(pool):
    assert "Freed" in cli("clean", "--all").stdout
    assert not list(pool.parent.glob("work/*/*"))
    assert "Nothing has run" in cli("status").stdout


def test_status_says_when_the_pool_is_gone(pool):
    shutil.rmtree(pool)
    assert "problem" in dataselect.status().summary["pools"][0]


@pytest.mark.parametrize(("typed", "offered"), [("tra", "train-sae"), ("rank --method k", "k-center")])
def test_the_shell_completes_commands_and_choices(monkeypatch, typed, offered):
    monkeypatch.setenv("_DATASELECT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"dataselect {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli().stdout.split() == [offered]

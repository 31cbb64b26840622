"""Several commands in one work directory at the same time."""

import json

import pytest
from processes import Fault, Process, pause, run
from whole_job import SAMPLES, SHARDS, contents

WAITING = "Waiting for"


def held_in(job, folder, stage, *arguments):
    """A run that has paused in the middle of a stage."""
    middle = len(job.by_stage()[stage]) * 3 // 8
    return Process(folder, *arguments, "--json", fault=Fault(stage, pause, middle)).until_paused()


def summary(process):
    return json.loads(process.wait().stdout)


def test_two_equal_runs_share_the_shards(job, tmp_path):
    job.before("rank", tmp_path)
    first = held_in(job, tmp_path, "encode", *job.commands["rank"])
    second = Process(tmp_path, *job.commands["rank"], "--json").until_it_says(WAITING)
    made = [summary(each)["shards_made"]["encode"] for each in (first.resume(), second)]
    assert sum(made) == SHARDS and min(made) >= 1
    assert len(list(tmp_path.glob("work/encode/*/part-*"))) == SHARDS * SAMPLES
    assert (first.stderr + second.stderr).count("\nrank:") == 1
    job.check_same(tmp_path, ["keep.parquet"])


def test_two_runs_share_the_reading_of_new_shards(job, tmp_path):
    arguments = ["filter", job.pool, "--workers", 1, "--where", "label = 1", "-o"]
    first = Process(tmp_path, *arguments, "a.csv", fault=Fault("index", pause, 5)).until_paused()
    second = Process(tmp_path, *arguments, "b.csv")
    second.until(lambda: len(list(tmp_path.glob("work/index/*/result.json"))) == SHARDS - 1)
    first.resume().wait(), second.wait()
    assert contents(tmp_path / "a.csv") == contents(tmp_path / "b.csv")


def test_two_runs_with_other_settings_get_their_own_results(job, tmp_path):
    other = ["rank", "--ratio", 0.5, "--method", "k-center", "--no-per-class", "-o", "other.parquet"]
    alone, together = (job.before("rank", tmp_path / name) for name in ("alone", "together"))
    run(alone, *other)
    first = held_in(job, together, "encode", *job.commands["rank"])
    # It replaces the remembered SAE under the first run's feet.
    second = Process(together, *other, "--json").until_it_says(WAITING)
    run(together, "train-sae", "--steps", 2, "--latents", 32, "--k", 2)
    assert sum(summary(each)["shards_made"]["encode"] for each in (first.resume(), second)) == SHARDS
    job.check_same(together, ["keep.parquet"])
    assert contents(together / "other.parquet") == contents(alone / "other.parquet")
    assert contents(alone / "other.parquet") != contents(together / "keep.parquet")


@pytest.mark.parametrize("options", [[], ["--all"]], ids=["clean", "clean --all"])
def test_clean_waits_for_a_run(job, tmp_path, options):
    job.before("rank", tmp_path)
    running = held_in(job, tmp_path, "encode", *job.commands["rank"])
    before = set(tmp_path.rglob("*"))
    cleaning = Process(tmp_path, "clean", *options).until_it_says(WAITING)
    assert set(tmp_path.rglob("*")) == before
    running.resume().wait(), cleaning.wait()
    job.check_same(tmp_path, ["keep.parquet"])
    assert len(list(tmp_path.glob("work/encode/*/result.json"))) == (0 if options else SHARDS)


def test_a_run_waits_for_clean(job, tmp_path):
    job.before("export", tmp_path)
    cleaning = Process(tmp_path, "clean", "--tokens", fault=Fault("tokens", pause)).until_paused()
    running = Process(tmp_path, *job.commands["rank"], "--json").until_it_says(WAITING)
    cleaning.resume().wait()
    assert summary(running)["made"] == {}
    job.check_same(tmp_path, ["keep.parquet"])

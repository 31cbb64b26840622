"""`--part` and `--ray` give what one process gives."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from pool_files import samples
from processes import Fault, Process, run, send
from recipes import run_script, scripts
from running import put_pool
from servers import closed_port, ray_cluster
from whole_job import SHARDS, contents

import dataselect
from dataselect.work.locks import lock
from dataselect.work.sharing import Part, plan_slots


def all_parts(folder, arguments, count):
    parts = [Process(folder, *arguments, "--part", f"{index}/{count}", "--json") for index in range(count)]
    return [json.loads(part.wait().stdout) for part in parts]


def shards_made(summaries, stage):
    return sum(summary.get("shards_made", {}).get(stage, 0) for summary in summaries)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_parts_give_what_one_process_does(job, tmp_path, count):
    job.before("rank", tmp_path)
    assert shards_made(all_parts(tmp_path, ["encode"], count), "encode") == SHARDS
    assert "encode" not in json.loads(run(tmp_path, *job.commands["rank"], "--json").stdout)["made"]
    paths = [summary["path"] for summary in all_parts(tmp_path, job.commands["export"], count)]
    assert set(paths) - {None} == {f"{tmp_path}/out/{{00000..00003}}.tar"}
    job.check_same(tmp_path, ["keep.parquet", "out"])


def test_parts_cache_features_and_leave_the_training(job, tmp_path):
    job.before("mimic-train", tmp_path)
    assert shards_made(all_parts(tmp_path, job.commands["mimic-train"], 2), "features") == SHARDS
    assert not (tmp_path / "work" / "mimic-train").exists()
    run(tmp_path, *job.commands["mimic-train"], "--no-build")
    run(tmp_path, *job.commands["filter"])
    job.check_same(tmp_path, ["clean.csv"])


def test_an_export_appears_with_its_last_part_even_if_that_was_killed(job, tmp_path):
    old = contents(job.before("export", tmp_path) / "out")
    export = [*job.commands["export"], "--part"]
    assert run(tmp_path, *export, "1/2").stdout == ""
    killed = Fault("staging", partial(send, signal.SIGKILL), 6)
    run(tmp_path, *export, "0/2", fault=killed, code=-signal.SIGKILL)
    assert contents(tmp_path / "out") == old
    assert run(tmp_path, *export, "0/2").stdout == f"{tmp_path}/out/{{00000..00003}}.tar\n"
    job.check_same(tmp_path, ["out"])


def test_a_part_builds_nothing_else(job, tmp_path):
    job.before("train-sae", tmp_path)
    work = tmp_path / "work"
    with pytest.raises(
        dataselect.DataselectError, match="lacks the results of train-sae, and --part forbids"
    ):
        dataselect.encode(part="0/2", work=work)
    with pytest.raises(dataselect.UsageError, match="give -o a folder"):
        dataselect.filter(part="0/2", output=tmp_path / "a.csv", work=work)
    for wrong in ("2/2", "1", "0/0", "-1/2", "a/b", ""):
        with pytest.raises(dataselect.UsageError, match="is not I/N"):
            dataselect.encode(part=wrong, work=work)


def test_every_shard_is_in_one_part_and_parts_are_even():
    names = [f"{number:05}.tar" for number in range(1243)]
    shares = [[name for name in names if name in Part(index, 5)] for index in range(5)]
    assert sorted(name for share in shares for name in share) == names
    assert all(210 < len(share) < 290 for share in shares)


@pytest.mark.parametrize(
    ("nodes", "gpus", "threads", "slots"),
    [
        ([{"CPU": 64, "GPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 2}], True, None, (12, 4, 1)),
        ([{"CPU": 64, "GPU": 8}, {}], False, None, (8, 8, 0)),
        ([{"CPU": 16}, {"CPU": 4}], True, None, (5, 4, 0)),
        ([{"CPU": 16}, {"CPU": 4}], False, 1, (20, 1, 0)),
    ],
)
def test_a_slot_is_a_gpu_or_some_cores(nodes, gpus, threads, slots):
    assert plan_slots(nodes, gpus, threads) == slots


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("ray")) as address:
        yield address


def waiters(path):
    """The processes that wait for a lock on `path`."""
    waiting = (line.split() for line in Path("/proc/locks").read_text().splitlines() if "->" in line)
    return [int(words[5]) for words in waiting if words[6].endswith(f":{path.stat().st_ino}")]


def hold_a_shard(job, folder):
    """Lock one shard of `encode`, so that the task that comes to it stays there."""
    path = folder / min(job.finished.glob("work/encode/*/lock")).relative_to(job.finished)
    path.parent.mkdir(parents=True)
    return path, lock(path, print)


def test_ray_outlasts_a_killed_worker(job, tmp_path, cluster):
    path, held = hold_a_shard(job, job.before("rank", tmp_path))
    with held:
        driver = Process(tmp_path, *job.commands["rank"], "--ray", cluster).until(lambda: waiters(path))
        (worker,) = waiters(path)
        assert worker != driver.pid
        os.kill(worker, signal.SIGKILL)
    assert "encode on Ray: 32 samples" in driver.wait().stderr
    assert driver.stdout == f"{tmp_path / 'keep.parquet'}\n"
    job.check_same(tmp_path, ["keep.parquet"])


def test_ray_indexes_and_exports(job, tmp_path, cluster):
    arguments = ["filter", job.pool, "--within", job.finished / "keep.parquet", "--shard-size", 5]
    driver = run(tmp_path, *arguments, "-o", "out/", "--ray", cluster)
    assert "index" not in dict(driver.changes) and "export on Ray: 16 samples" in driver.stderr
    job.check_same(tmp_path, ["out"])
    assert not list(tmp_path.glob("work/export/*/blocks"))


def test_a_signal_ends_the_tasks_too(job, tmp_path, cluster):
    path, held = hold_a_shard(job, job.before("rank", tmp_path))
    with held:
        driver = Process(tmp_path, "encode", "--ray", cluster).until(lambda: waiters(path))
        os.kill(driver.pid, signal.SIGTERM)
        assert not driver.wait(143).has_orphans()
        deadline = time.monotonic() + 60
        while waiters(path):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_the_recipe(tmp_path, cluster, backbone):
    put_pool(tmp_path / "pool", 2, samples=10)
    (script,) = scripts("Ray")
    done = run_script(script.replace("head:6379", cluster), tmp_path, {"dinov2-small": backbone})
    assert done.stderr.count(" on Ray: ") == 2
    assert len(samples(done.stdout.strip())) == 6


def test_a_cluster_that_is_not_there(job, tmp_path):
    pytest.importorskip("ray")
    with closed_port() as address:
        failed = run(tmp_path, "filter", job.pool, "--ray", address, code=1)
    assert failed.stderr.startswith(f"Error: No Ray cluster answers at {address};")

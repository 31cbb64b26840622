import json
import os
import signal
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pool_files import numbered, picture, put, put_parquet, put_tar

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.formats import read_manifest, write_manifest
from dataselect.manifests.model import Manifest
from dataselect.stages.filter import filter
from dataselect.stages.mimic_train import mimic_train

CLI = [sys.executable, "-m", "dataselect_cli"]
SAMPLES, WRONG = 240, range(0, 240, 10)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATASELECT_WORK", raising=False)


@pytest.fixture
def pool(tmp_path):
    """Twenty samples, of which 3 has no score, and one failed download."""
    members = numbered(20, txt=lambda n: f"photo {n}", json=lambda n: {"score": n} if n != 3 else {})
    put_tar(tmp_path / "pool/0.tar", members | {"000099.txt": b"no image"})
    return "pool"


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A trained pool of three far-apart classes, with a wrong label on every tenth sample."""
    folder, rng = tmp_path_factory.mktemp("noisy"), np.random.default_rng(0)
    classes = np.arange(SAMPLES) % 3
    columns = {
        "image": [picture(n, width=200 if n % 4 else 16) for n in range(SAMPLES)],
        "vector": list((6 * np.eye(8)[classes] + rng.normal(size=(SAMPLES, 8))).astype(np.float32)),
        "label": (classes + np.isin(np.arange(SAMPLES), WRONG)) % 3,
    }
    put_parquet(folder / "pool/0.parquet", columns)
    mimic_train(folder / "pool", embeddings="vector", work=folder / "work")
    return folder / "work"


def keys(outcome):
    return [int(key) for key in read_manifest(outcome.path).table["key"].to_pylist()]


def manifest_of(numbers, **columns):
    return Manifest(
        pa.table({"shard": ["0.tar"] * len(numbers), "key": [f"{n:06}" for n in numbers], **columns})
    )


def test_every_drop_is_counted_under_one_reason(pool):
    scope = {"within": manifest_of([*range(15, 1, -1), 99]), "exclude": manifest_of([0, 14])}
    outcome = filter(pool, where="score >= 6 AND width = 16", count=5, **scope)
    assert keys(outcome) == [15, 13, 12, 11, 10]
    assert outcome.summary["dropped"] == {
        "without an image": 1,
        "outside --within": 6,
        "by --exclude": 1,
        "with NULL in --where": 1,
        "by --where": 3,
        "by --count": 4,
    }


@pytest.mark.parametrize("ending", [".parquet", ".csv"])
def test_the_order_and_scores_of_within_carry_over(pool, ending):
    ranked = manifest_of([7, 2, 9, 4], rank=[1, 2, 3, 4], gain=[None, 0.5, 0.25, 0.125])
    outcome = filter(pool, within=write_manifest(ranked, f"ranked{ending}"), where="rank != 2")
    assert outcome.manifest.table.to_pydict() == ranked.table.take([0, 2, 3]).to_pydict()


def test_a_ratio_is_of_the_candidates_and_random_without_a_ranking(pool):
    plain = filter(pool, where="score >= 5")
    small, large = (keys(filter(where="score >= 5", ratio=ratio)) for ratio in (0.25, 0.5))
    assert keys(plain) == list(range(5, 20))
    assert (len(small), len(large), large[:5]) == (5, 10, small)
    assert sorted(small) != list(range(5, 10))
    assert (
        keys(filter(within=plain.path, count=5)) == small != keys(filter(within=plain.path, count=5, seed=1))
    )
    assert len(keys(filter(where="score >= 5", ratio=0.9))) == 15


def test_joined_columns_and_a_users_own_clip_score(pool, tmp_path):
    put(tmp_path / "scores.csv", "key,CLIP_score\n000001,0.4\n000002,0.1\n000005,NaN\n")
    outcome = filter(pool, metadata="scores.csv", on="key", where="clip_score > 0.3", no_build=True)
    assert keys(outcome) == [1]


def test_a_pool_of_metadata_alone_gives_datacomps_uids(tmp_path):
    put_parquet(tmp_path / "pool/0.parquet", {"uid": [f"{n:032x}" for n in (9, 5, 7)], "x": [1, 1, 0]})
    assert np.load(filter("pool", where="x = 1", output="keep.npy").path).tolist() == [(0, 5), (0, 9)]
    assert keys(filter(exclude="keep.npy")) == [2]


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"where": "score > 99"}, DataselectError, r"No sample is left \(.*19 by --where"),
        ({"where": "scor > 1 AND clip_score > 0"}, DataselectError, "no column 'scor'"),
        ({"ratio": 0.01}, DataselectError, "rounds down to none"),
        ({"votes": "gmm"}, UsageError, "add --mimic"),
        ({"shard_size": 5}, UsageError, "give -o a folder"),
        ({"shard_size": 0}, UsageError, "1 or more"),
    ],
)
def test_mistakes_leave_the_old_manifest(pool, tmp_path, rules, error, message):
    put(tmp_path / "keep.csv", "old")
    with pytest.raises(error, match=message):
        filter(pool, output="keep.csv", no_build=True, **rules)
    assert (tmp_path / "keep.csv").read_text() == "old"


def test_a_npy_without_uids_is_refused_before_any_model_runs(pool):
    with pytest.raises(DataselectError, match="lists uids, and this pool has none"):
        filter(pool, mimic=True, output="keep.npy", no_build=True)


def test_a_dry_run_plans_only_what_the_rules_need(pool, tmp_path):
    assert filter(pool, where="score > 1", output="out/", dry_run=True).summary["plan"] == []
    assert not (tmp_path / "out").exists()
    filter(pool)
    plan = filter(where="clip_score > 0.3", dry_run=True).summary["plan"]
    assert plan and "mimic-train" not in [step["stage"] for step in plan]


def test_plain_rules_and_exports_load_no_model(pool):
    script = """
import sys, dataselect
dataselect.filter(within=dataselect.filter("pool", where="score > 9").path, output="out/", shard_size=4)
print(sorted({"torch", "numba", "sklearn", "webdataset"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    with open("out/sizes.json") as file:
        assert list(json.load(file).values()) == [4, 4, 2]


def test_mimic_drops_the_wrong_labels_and_ranks_the_rest(noisy):
    outcome = filter(mimic=True, work=noisy, no_build=True)
    assert set(range(SAMPLES)) - set(keys(outcome)) == set(WRONG)
    assert outcome.summary["dropped"] == {"by --mimic": len(WRONG)}
    assert outcome.summary["estimated_noise"] == pytest.approx(0.1, abs=0.03)
    scores = outcome.manifest.table.select(["keep_probability", "mimic_score"]).to_pylist()
    assert scores == sorted(scores, key=lambda row: tuple(row.values()), reverse=True)


def test_a_budget_draws_the_line_in_place_of_the_votes(noisy):
    voted = keys(filter(mimic=True, work=noisy))
    assert keys(filter(mimic=True, ratio=0.5, work=noisy)) == voted[:120]
    assert keys(filter(mimic=True, ratio=0.95, work=noisy))[: len(voted)] == voted


def test_where_reads_the_scores_without_mimic(noisy):
    assert keys(filter(where="keep_probability < 0.5", work=noisy, no_build=True)) == list(WRONG)
    narrow = filter(mimic=True, where="width < 200", work=noisy, no_build=True)
    again = filter(within=narrow.path, where="keep_probability >= 0.5", work=noisy, no_build=True)
    assert again.manifest.table == narrow.manifest.table


def start_pipe(work, *first):
    stages = [first, ["rank", "--within", "-", "--ratio", "0.3", "--method", "random"]]
    stages.append(["filter", "--within", "-", "-o", "subset/"])
    processes, stdin = [], subprocess.PIPE
    for stage in stages:
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen([*CLI, *stage, "--work", str(work)], **pipes, text=True))
        if stdin is not subprocess.PIPE:
            stdin.close()
        stdin = processes[-1].stdout
    return processes


def finish(processes):
    codes = [process.wait(120) for process in processes]
    return codes, processes[-1].stdout.read(), [process.stderr.read() for process in processes]


def test_clean_cover_and_reshard_in_one_pipe(noisy, tmp_path):
    codes, printed, errors = finish(start_pipe(noisy, "filter", "--mimic", "--where", "width >= 200"))
    assert codes == [0, 0, 0], errors
    assert printed == f"{tmp_path}/subset/{{00000..00000}}.tar\n"
    clean = {n for n in range(SAMPLES) if n % 4 and n not in WRONG}
    kept = read_manifest("subset/keys.csv").table.to_pydict()
    assert kept["rank"] == list(range(1, len(clean) * 3 // 10 + 1))
    assert set(map(int, kept["key"])) <= clean
    with tarfile.open("subset/00000.tar") as tar:
        images = {tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")}
    assert images == {picture(int(key), width=200) for key in kept["key"]}


def test_a_pipe_whose_first_command_is_killed_writes_nothing(noisy, tmp_path):
    filter(mimic=True, work=noisy)  # an earlier result, which the pipe must not fall back on
    processes = start_pipe(noisy, "filter", "--mimic", "--exclude", "-")  # it waits for its stdin
    processes[0].kill()
    codes, printed, errors = finish(processes)
    assert (codes, printed) == ([-signal.SIGKILL, 1, 1], "")
    assert all("command before this failed" in error for error in errors[1:])
    assert os.listdir(tmp_path) == []

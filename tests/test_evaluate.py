"""`evaluate` on small pools of coloured pictures."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from pool_files import put, put_parquet, put_tar
from running import CLASSES, cli, patchwork, put_pool, put_shard
from safetensors.torch import save_file

import dataselect
from dataselect import DataselectError, Manifest, UsageError, evaluate
from dataselect.backbones import normalise
from dataselect.mimic.training import Trainer
from dataselect.pool.images import decode
from dataselect.progress import Silent
from dataselect.stages.choosing import find_rows
from dataselect.stages.evaluate_choices import choose_model, manifest_names
from dataselect.stages.evaluate_results import last_evaluation
from dataselect.stages.run import open_run

NAMES = ["ant", "bee", "cat", "dog"]
TESTED = range(200, 240)


class Heard(Silent):
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += message + "\n"


@pytest.fixture
def pool(tmp_path):
    return put_pool(tmp_path / "pool", shards=2)


@pytest.fixture
def held_out(tmp_path):
    return put_shard(tmp_path / "test", 5)


def subset(pool, numbers):
    table = pa.table({"shard": [f"{n // 40:03}.tar" for n in numbers], "key": [f"{n:05}" for n in numbers]})
    return Manifest(table, sources=(str(pool),))


def put_rows(path, numbers, names=None, **columns):
    images = [{"bytes": patchwork(number), "path": None} for number in numbers]
    made = {name: [value(number) for number in numbers] for name, value in columns.items()}
    return put_parquet(path, {"image": images, **made}, names and {"label": names})


def scores(manifests, test, model, **options):
    return evaluate(manifests, test=test, model=model, **{"seeds": 2, **options}).summary["evaluation"]


def accuracy(arm):
    return np.mean(arm["metrics"]["accuracy"])


def stored(manifest):
    with open_run("report", (), {}, [manifest]) as run:
        found = last_evaluation(run, find_rows(run, manifest, "it"))
        return found, found and found.test_set(run)


def test_a_subset_of_wrong_labels_loses_to_random_and_one_of_right_labels_wins(tmp_path, held_out, backbone):
    pool = tmp_path / "pool"
    wrong = lambda n: n < 24  # noqa: E731
    for shard in range(2):
        numbers = range(40 * shard, 40 * shard + 40)
        labels = {f"{n:05}.cls": b"%d" % ((n + wrong(n)) % CLASSES) for n in numbers}
        put_tar(
            pool / f"{shard:03}.tar",
            dict(sorted((labels | {f"{n:05}.png": patchwork(n) for n in numbers}).items())),
        )
    found = scores([subset(pool, range(20)), subset(pool, range(40, 60))], held_out, backbone, seeds=4)
    bad, good = found["manifests"]
    assert accuracy(bad["subset"]) < 10 and accuracy(good["subset"]) > 80
    assert bad["gain"]["accuracy"] < -30 and good["gain"]["accuracy"] > 10
    assert (good["random"]["samples"], found["pool"]["samples"], found["test_samples"]) == (20, 80, 40)
    assert len(set(good["random"]["models"])) == 4


def test_the_command_prints_a_table_and_a_path_and_repeats_no_work(tmp_path, pool, held_out, backbone):
    dataselect.filter(pool, count=20, output=tmp_path / "keep.csv")
    first = evaluate(tmp_path / "keep.csv", test=held_out, model=backbone)
    assert list(first.summary["made"]) == ["features", "evaluate"]
    done = cli("evaluate", tmp_path / "keep.csv", "--test", held_out, "--model", backbone)
    with open(done.stdout.strip()) as file:
        assert json.load(file)["pool"] == first.summary["evaluation"]["pool"]
    row = next(line for line in done.stderr.splitlines() if "whole pool" in line)
    assert row.split()[2:4] == ["80", f"{accuracy(first.summary['evaluation']['pool']):.1f}"]
    dataselect.clean()
    assert evaluate(tmp_path / "keep.csv", test=held_out, model=backbone).summary["made"] == {}


def test_a_test_set_that_numbers_its_classes_differently_is_matched_by_name(tmp_path, backbone):
    pool = put_rows(tmp_path / "pool/0.parquet", range(60), NAMES, label=lambda n: n % 4)
    manifest, heard = dataselect.filter(pool, count=30).manifest, Heard()
    test = put_rows(tmp_path / "t/0.parquet", TESTED, ["eel", "cat", "bee", "ant"], label=lambda n: 3 - n % 4)
    found = scores(manifest, test, backbone, progress=heard)
    assert found["test_samples"] == 30 and accuracy(found["pool"]) > 90
    assert "10 test images of 1 class that the pool lacks (eel)" in heard.text
    assert "lacks 1 of the pool's classes (dog)" in heard.text


def test_folders_of_names_need_the_names_of_a_numbered_pool(tmp_path, pool, backbone):
    for n in TESTED:
        put(tmp_path / "test" / NAMES[n % 4].upper() / f"{n}.png", patchwork(n))
    with pytest.raises(DataselectError, match=r"No class of the test set \(ANT.*--class-names"):
        scores(subset(pool, range(20)), tmp_path / "test", backbone)
    names = put(tmp_path / "names.txt", "\n".join(NAMES))
    found = scores(subset(pool, range(20)), tmp_path / "test", backbone, class_names=names)
    assert found["classes"] == NAMES and accuracy(found["pool"]) > 90


def test_one_table_may_label_both_sets_but_not_where_their_keys_collide(tmp_path, backbone):
    pool = put_pool(tmp_path / "pool", shards=2, labels=False)
    rows = [f"{n:05},{n % 4},{'ab'[n // 4 % 2]}" for n in (*range(80), *TESTED)]
    table = put(tmp_path / "all.csv", "\n".join(["key,y,place", *rows]))
    options = {"metadata": table, "label": "y", "group": "label,Place"}
    found = scores(subset(pool, range(20)), put_shard(tmp_path / "a", 5, labels=False), backbone, **options)
    assert accuracy(found["pool"]) > 90 and found["groups"]["names"][:3] == ["0, a", "0, b", "1, a"]
    from_zero = put_tar(tmp_path / "b/0.tar", {f"{n:05}.png": patchwork(n + 201) for n in range(40)})
    with pytest.raises(DataselectError, match=r"no labels.*--test-metadata"):
        scores(subset(pool, range(20)), from_zero, backbone)
    own = put(tmp_path / "own.csv", "\n".join(["key,kind", *(f"{n:05},{(n + 201) % 4}" for n in range(40))]))
    found = scores(subset(pool, range(20)), from_zero, backbone, test_metadata=own, test_field="kind")
    assert accuracy(found["pool"]) > 90


def test_groups_get_shares_and_the_worst_accuracy(tmp_path, backbone):
    site = lambda n: "rare" if n % 4 == 3 else "common"  # noqa: E731
    pool = put_rows(tmp_path / "pool/0.parquet", range(60), label=lambda n: n % 4, site=site)
    test = put_rows(tmp_path / "test/0.parquet", TESTED, label=lambda n: n % 4, site=site)
    manifest, heard = dataselect.filter(pool, where="site = 'common'").manifest, Heard()
    found = scores(manifest, test, backbone, group="site", progress=heard)
    assert found["groups"]["test_samples"] == [30, 10] and found["groups"]["pool_shares"] == [75, 25]
    assert found["manifests"][0]["group_shares"] == [100, 0]
    assert found["manifests"][0]["subset"]["metrics"]["worst_group"] == [0]
    assert found["pool"]["metrics"]["worst_group"][0] > 80
    assert ["rare", "10", "25.0", "0.0", "0.0"] in [line.split()[:5] for line in heard.text.splitlines()]
    with pytest.raises(DataselectError, match=r"no values for --group sight.*site"):
        scores(manifest, test, backbone, group="sight")


def test_broken_and_unlabelled_samples_are_left_out_and_shift_no_label(tmp_path, backbone):
    def put_faulty(path, numbers):
        members = {"a.png": b"broken", "a.cls": b"1", "b.png": patchwork(0)}
        for n in numbers:
            members |= {f"{n}.png": patchwork(n), f"{n}.cls": b"%d" % (n % 4)}
        return put_tar(path, members)

    manifest = dataselect.filter(put_faulty(tmp_path / "pool/0.tar", range(60))).manifest.head(22)
    found = scores(manifest, put_faulty(tmp_path / "test/0.tar", TESTED), backbone)
    sizes = found["manifests"][0]["subset"]["samples"], found["pool"]["samples"], found["test_samples"]
    assert sizes == (20, 60, 40) and accuracy(found["pool"]) > 90


def test_no_model_trains_on_the_test_shards(pool, backbone):
    found = scores(subset(pool, range(30, 50)), pool / "001.tar", backbone)
    assert (found["manifests"][0]["subset"]["samples"], found["pool"]["samples"]) == (10, 40)
    with pytest.raises(DataselectError, match="is the pool itself"):
        scores(subset(pool, range(20)), pool, backbone)


def test_a_bad_test_shard_fails_before_any_work(tmp_path, pool, held_out, backbone):
    put(held_out.with_name("cut.tar"), held_out.read_bytes()[:5000])
    with pytest.raises(DataselectError, match=r"cut\.tar"):
        scores(subset(pool, range(20)), held_out.parent, backbone, max_bad_shards=1)
    assert not (tmp_path / "work/features").exists()


@pytest.mark.parametrize(
    "options", [{"test": ()}, {"test": ""}, {"train": "some"}, {"seeds": 0}, {"epochs": 3}, {"task": "clip"}]
)
def test_wrong_usage(pool, options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        evaluate(subset(pool, range(20)), **{"test": "test.tar", **options})


def test_a_dry_run_writes_nothing(tmp_path, pool, held_out):
    plan = evaluate(subset(pool, range(20)), test=held_out, dry_run=True).summary["plan"]
    assert [step["stage"] for step in plan] == ["features", "evaluate"] and not (tmp_path / "work").exists()


def test_the_default_model_had_no_part_in_the_selection(pool):
    def default(task, *recipes):
        with open_run("evaluate", pool, {}) as run:
            return choose_model(
                run, [Manifest(pa.table({}), recipe=each) for each in recipes], task, None, None
            ).name

    cleaned = {"extract": {"backbone": "dinov2-small"}, "within": {"filter": {"mimic": True}}}
    assert default("retrieve", {"extract": {"backbone": "dinov2-small"}}) == "clip-b32"
    assert default("retrieve", cleaned) == default("classify", cleaned) == "resnet18"
    assert default("classify", cleaned, {"extract": {"backbone": "resnet18.a1_in1k"}}) == "resnet50"


def test_manifests_get_distinct_names_without_credentials():
    given = ["a/keep.csv", "b/keep.csv", "https://me:secret@host/x.csv?token=secret", "-"]
    assert manifest_names(given) == ["a/keep.csv", "b/keep.csv", "x.csv", "subset 4"]


def test_an_evaluation_is_found_again_until_the_pool_changes(pool, held_out, backbone):
    first, second = subset(pool, range(20)), subset(pool, range(30, 60))
    found = scores([first, second], held_out, backbone)
    evaluation, (_, tested) = stored(second)
    assert evaluation.table.rows[0][:2] == ["subset 2", "30"]
    assert tested.table(["key"])["key"].to_pylist() == [f"{n:05}" for n in TESTED]
    assert evaluation.labels.tolist() == [n % 4 for n in TESTED]
    assert 100 * evaluation.right("random").mean(1) == pytest.approx(
        found["manifests"][1]["random"]["metrics"]["accuracy"]
    )
    assert evaluation.probe("pool").weight.shape == (4, 32)
    assert stored(subset(pool, range(21)))[0] is None
    held_out.unlink()
    assert stored(first)[0] and stored(first)[1] is None
    put_shard(pool, 2)
    assert stored(first)[0] is None


def test_a_fine_tune_learns_and_resumes_to_the_same_weights(tmp_path, pool, held_out, backbone, monkeypatch):
    manifest = subset(pool, range(64))
    options = {"train": "all", "seeds": 1, "epochs": 4, "whole_pool": False, "learning_rate": 1e-4}
    found = scores(manifest, held_out, backbone, **options)
    assert accuracy(found["manifests"][0]["subset"]) > 90 and found["pool"] is None
    evaluation, _ = stored(manifest)
    network, weights = evaluation.network("subset"), evaluation.weights("subset").read_bytes()
    pixels = torch.from_numpy(np.stack([decode(patchwork(n), 32) for n in TESTED]))
    assert (
        network(normalise(network.tower, pixels)).argmax(1).numpy() == evaluation.predictions("subset")
    ).mean() > 0.95
    assert not torch.equal(network.body.pos_embed, evaluation.network("random").body.pos_embed)

    shutil.rmtree(tmp_path / "work")
    monkeypatch.setenv("DATASELECT_CHECKPOINT_SECONDS", "0")
    steps, step = [], Trainer.step

    def interrupted(trainer, batch):
        steps.append(trainer.done)
        if len(steps) == 4:
            raise KeyboardInterrupt
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        scores(manifest, held_out, backbone, **options)
    dataselect.clean()
    scores(manifest, held_out, backbone, **options)
    assert steps[:9] == [0, 1, 2, 3, 3, 4, 5, 6, 7]
    assert stored(manifest)[0].weights("subset").read_bytes() == weights


@pytest.fixture(scope="module")
def untrained_clip(tmp_path_factory):
    import open_clip

    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 16, "layers": 1, "head_width": 8},
        "text_cfg": {"context_length": 4, "width": 8, "heads": 1, "layers": 1},
    }
    put(folder / "open_clip_config.json", json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def test_caption_pools_get_recall_both_ways(tmp_path, untrained_clip):
    pool = put_rows(
        tmp_path / "pool/0.parquet", range(80), caption=lambda n: NAMES[(n + (n < 16)) % 4], n=int
    )
    test = put_rows(tmp_path / "test/0.parquet", TESTED, caption=lambda n: NAMES[n % 4])
    manifests = [dataselect.filter(pool, where=where).manifest for where in ("n < 16", "n >= 40")]
    swapped, right = (
        each["subset"]["metrics"] for each in scores(manifests, test, untrained_clip)["manifests"]
    )
    for name in ("image_to_text", "text_to_image"):
        assert swapped[name][0] < 30 and right[name][0] > 50
    tuned = scores(manifests[1], test, untrained_clip, train="all", seeds=1, epochs=2, whole_pool=False)
    assert tuned["manifests"][0]["subset"]["metrics"]["image_to_text"][0] > 50

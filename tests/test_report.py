"""`report` on manifests of every origin."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from pool_files import put, put_parquet, put_tar
from report_pools import LABELS, MARKUP, SAE, SAMPLES, WRONG, Ranked, key_of, members, page_of
from running import cli, patchwork, put_pool
from scipy import stats
from servers import web_server
from test_evaluate import untrained_clip  # noqa: F401

import dataselect
from dataselect import DataselectError, Manifest, UsageError
from dataselect.backbones import Backbone
from dataselect.model_names import ModelSpec
from dataselect.pool.images import decode
from dataselect.reporting.pictures import SIDE, with_heat
from dataselect.sae.model import Sae
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import open_run


@pytest.fixture(scope="module")
def original(tmp_path_factory, backbone):
    return Ranked.make(tmp_path_factory.mktemp("ranked"), backbone)


@pytest.fixture
def ranked(original, tmp_path):
    """With a copy of its work directory as this test's own."""
    shutil.copytree(original.work, tmp_path / "work")
    return original


def numbers_in(manifest):
    return [int(key[:3]) for key in manifest.table["key"].to_pylist()]


def patch_codes(ranked, numbers):
    """Dense [images, patches, latents], straight from the backbone and the SAE."""
    sae = Sae.from_bytes(next(ranked.work.glob("train-sae/*/sae.safetensors")).read_bytes())[0]
    model = Backbone.load(ModelSpec.parse(ranked.backbone), torch.device("cpu"))
    tokens, _ = model.look(np.stack([decode(patchwork(number), 32) for number in numbers]))
    return np.stack([sae.encode(each).times(torch.eye(sae.latents)).numpy() for each in tokens])


def test_a_ranking_gets_its_own_figures_picks_and_rejects(ranked):
    page, order = page_of(ranked.manifest), numbers_in(dataselect.rank().manifest)
    assert page.sections == [
        "support",
        "concepts",
        "picks",
        "classes",
        "gain",
        "sae",
        "rejects",
        "recipe",
        "absent",
    ]
    assert "Keeps 20 of 80 samples (25.0%)" in page.text("header") and page.summary["made"] == {}
    support = patch_codes(ranked, order[:20]).max(1).sum(0)
    assert page.summary["effective_number"]["value"] == pytest.approx(
        np.exp(stats.entropy(support)), rel=0.01
    )
    assert page.numbers("picks") == order[:12] + order[14:20] + order[-6:]
    for number, card in zip(page.numbers("picks"), page.cards["picks"], strict=True):
        assert np.abs(card["pictures"][0].astype(int) - decode(patchwork(number), SIDE)).mean() < 4
    assert "the image is in no known format b<i>.tar cut 1" in page.text("rejects")
    assert "it has no image b<i>.tar lost 1" in page.text("rejects")
    assert str(ranked.home) not in page.html
    assert "latents 64" in page.text("recipe") and "5 of 20" in page.text("classes")


def test_a_concept_shows_its_strongest_images_with_their_own_patches_lit(ranked):
    codes = patch_codes(ranked, range(SAMPLES))
    strongest = np.argsort(-codes.max(1)[:, codes.max(1).std(0).argmax()])[:12]
    kept = dataselect.filter(where=f"try_cast(key[:3] AS INT) IN {tuple(strongest.tolist())}").manifest
    page = page_of(kept)
    assert page.summary["concepts"]["enhanced"]
    latent = int(page.text("concepts").split("Concept ")[1].split()[0])
    strength, best = codes[:, :, latent].max(1), page.numbers("concepts")[0]
    assert strength[best] == pytest.approx(strength[numbers_in(kept)].max(), rel=0.02)
    expected = with_heat(decode(patchwork(best), SIDE), codes[best, :, latent].reshape(4, 4) / strength[best])
    plain, lit = (
        np.abs(each.astype(int) - expected).mean() for each in page.cards["concepts"][0]["pictures"]
    )
    assert lit < 4 < 15 < plain


def test_users_texts_stay_text_and_no_credential_appears(ranked):
    where = f"caption != 'https://me:hunter2@host/<b>' AND key != '{'x' * 3000}'"
    page = page_of(dataselect.filter(within=ranked.manifest, where=where).manifest)
    assert MARKUP in page.text("picks") and LABELS[3] in page.text("classes")
    assert "https://host/<b>" in page.text("recipe") and "script" not in page.tags
    assert not any(text in page.html for text in ("hunter2", "\u202e", "<img src=x", "b<i>", "x" * 2001))


def test_a_pool_and_a_manifest_behind_credentials(tmp_path):
    put_pool(tmp_path / "site", shards=1)
    put(tmp_path / "site/keep.csv", "shard,key\n000.tar,00003\n")
    with web_server(tmp_path / "site") as server:
        manifest, pool = (
            f"{server.url.replace('://', '://me:hunter2@')}/{name}?token=hunter2"
            for name in ("keep.csv", "000.tar")
        )
        page = page_of(manifest, source=pool, concepts=False)
    assert page.numbers("picks") == [3] and server.url in page.text("header")
    assert "hunter2" not in page.html + json.dumps(page.summary)


def test_the_manifests_settings_are_used_and_not_brought_back(ranked, tmp_path):
    first = page_of(ranked.manifest).html
    dataselect.train_sae(**{**SAE, "latents": 32})
    newer = dataselect.filter(within=dataselect.rank(count=20).manifest, count=10).manifest
    dataselect.train_sae(**{**SAE, "latents": 16})
    assert page_of(ranked.manifest, no_build=True).html == first
    assert "are 32 latents" in page_of(newer).text("sae")
    assert "are 16 latents" in page_of(replace(newer, recipe={})).text("sae")
    page_of(ranked.manifest)
    with open_run("rank", (), {}) as run:
        assert Recipe.remembered(run).sae.latents == 16
    dataselect.clean()
    assert page_of(ranked.manifest, no_build=True).summary["made"] == {}


def test_what_is_lacking_is_made_unless_that_is_declined(original, tmp_path):
    plan = dataselect.report(original.manifest, dry_run=True).summary["plan"]
    assert [step["stage"] for step in plan] == ["extract", "train-sae", "encode"]
    assert not (tmp_path / "work").exists()
    with pytest.raises(DataselectError, match="lacks the results of extract"):
        dataselect.report(original.manifest, no_build=True)
    bare = page_of(original.manifest, concepts=False, no_build=True)
    assert "support" not in bare.sections and "gain" in bare.sections
    assert "are 64 latents" in page_of(original.manifest).text("sae")


def test_a_saved_sae_has_heat_maps_and_no_metrics(ranked):
    dataselect.train_sae(saved=dataselect.train_sae(**SAE).path)
    page = page_of(dataselect.rank(count=20).manifest)
    assert "came from a file" in page.text("sae") and len(page.cards["concepts"][0]["pictures"]) == 2


def test_a_hand_made_list(ranked, tmp_path):
    rows = [f'a.tar,"{key_of(number).replace(chr(34), 2 * chr(34))}",' for number in (8, 4, 8)]
    listed = put(
        tmp_path / "mine.csv", "\n".join(["Shard,Key,gain", *rows, "a.tar,nowhere,", "b<i>.tar,cut,"])
    )
    page = page_of(listed)
    assert "Keeps 2 of 80" in page.text("header") and [
        len(card["pictures"]) for card in page.cards["picks"]
    ] == [1, 1, 0]
    assert "Not in the pool: 1 row" in page.text("header") and "--exclude: 1 row" in page.text("header")
    assert "3 classes have no sample left" in page.text("classes")
    assert "no recipe" in page.text("recipe") and "no gains" in page.text("absent")


def test_within_narrows_the_comparison_and_a_whole_pool_has_none(ranked):
    half = dataselect.rank(ratio=0.5).manifest
    assert "Keeps 20 of 40" in page_of(ranked.manifest, within=half).text("header")
    assert "keeps every sample" in page_of(half, within=half).text("absent")
    with pytest.raises(DataselectError, match="None of the manifest's samples"):
        dataselect.report(ranked.manifest, exclude=half)


def test_the_lowest_mimic_scores_are_the_pools_or_else_the_manifests(ranked, tmp_path):
    dataselect.mimic_train(model=ranked.backbone, epochs=3)
    scored = dataselect.filter(mimic=True, ratio=1).manifest
    scores = dict(zip(numbers_in(scored), scored.table["mimic_score"].to_pylist(), strict=True))
    clean = scored.head(70)
    page = page_of(clean, concepts=False)
    assert page.numbers("mimic") == sorted(scores, key=scores.get)[:18]
    assert set(WRONG) <= set(page.numbers("mimic")) and "dropped" in page.text("mimic")
    elsewhere = page_of(clean, concepts=False, work=tmp_path / "other")
    assert elsewhere.numbers("mimic") == sorted(numbers_in(clean), key=scores.get)[:18]


def test_duplicate_groups_and_what_the_subset_keeps_of_them(tmp_path):
    pictures = [0, 1, 2, 1, 3, 1, 2, 4]
    pool = put_tar(
        tmp_path / "pool/0.tar", {f"{at}.png": patchwork(each) for at, each in enumerate(pictures)}
    )
    assert "found no near-copies" in page_of(
        dataselect.filter(pool, where="key < '3'", dedup=True).manifest, concepts=False
    ).text("duplicates")
    page = page_of(dataselect.filter(dedup=True).manifest, concepts=False)
    assert "2 groups of near-copies, which hold 3 spare copies" in page.text("duplicates")
    assert "at most one of each" in page.text("duplicates")
    page = page_of(dataselect.filter(where="key > '2'").manifest, concepts=False)
    assert page.numbers("duplicates") == [3, 5, 1, 6, 2] and "keeps 1 spare copy." in page.text("duplicates")


@pytest.mark.parametrize("labels", [{}, {"label": [None, *range(1, 60)]}])
def test_a_pool_without_images(tmp_path, labels):
    texts = {"text": [f"line {number} {MARKUP}" for number in range(60)], "n": list(range(60))}
    pool = put_parquet(tmp_path / "pool/0.parquet", texts | labels)
    page = page_of(dataselect.filter(pool, where="n < 24").manifest)
    assert "img" not in page.tags and f"line 22 {MARKUP}" in page.text("picks")
    assert "The pool has no images" in page.text("absent")
    assert "no label" in page.text("classes") if labels else "no labels" in page.text("absent")


def test_after_evaluate(ranked, tmp_path):
    test = shutil.copytree(ranked.test, tmp_path / "test")
    found = dataselect.evaluate(ranked.manifest, test=test, model=ranked.backbone, seeds=2).summary[
        "evaluation"
    ]
    page, (own,) = page_of(ranked.manifest), found["manifests"]
    rows = page.summary["accuracy_by_concept"]
    for kind in ("subset", "random"):
        overall = sum(row["images"] * row[kind] for row in rows) / 40
        assert overall == pytest.approx(np.mean(own[kind]["metrics"]["accuracy"]), abs=0.01)
        assert f"{overall:.1f}" in page.text("evaluation")
    fidelity = page.summary["fidelity"]
    assert fidelity["top1"] > 80 and fidelity["kl"] > 0 and "KL divergence" in page.text("sae")
    assert "a random 12 of the 40" in page_of(ranked.manifest, test_images=12).text("evaluation")
    assert "evaluation" not in page_of(dataselect.rank(count=21).manifest, concepts=False).sections
    put_tar(test / "test.tar", members(range(300, 340)))
    changed = page_of(ranked.manifest)
    assert "evaluation" in changed.sections and "has gone or changed" in changed.text("absent")


def test_after_evaluate_on_captions(ranked, untrained_clip):  # noqa: F811
    dataselect.evaluate(ranked.manifest, test=ranked.test, model=untrained_clip, task="retrieve", seeds=2)
    page = page_of(ranked.manifest)
    assert "Test image→text R@1" in page.text("header") and "R@1 by concept" in page.text("evaluation")
    assert "the evaluation is of captions" in page.text("absent")


def test_finer_cam_maps_follow_a_fine_tune(ranked, monkeypatch):
    pytest.importorskip("pytorch_grad_cam")
    tuning = {"train": "all", "seeds": 1, "epochs": 1, "whole_pool": False}
    dataselect.evaluate(ranked.manifest, test=ranked.test, model=ranked.backbone, **tuning)
    page = page_of(ranked.manifest, concepts=False)
    assert page.numbers("evaluation") == np.repeat(page.numbers("evaluation")[::3], 3).tolist()
    assert [len(card["pictures"]) for card in page.cards["evaluation"]] == [1, 2, 2] * 6
    monkeypatch.setitem(sys.modules, "pytorch_grad_cam", None)
    assert "grad-cam package" in page_of(ranked.manifest, concepts=False).text("absent")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"output": "keep.parquet"}, UsageError, "end it in .html"),
        ({"output": "folder.html"}, DataselectError, "it is a folder"),
        ({"test_images": 0}, UsageError, "--test-images"),
        ({"within": "-", "exclude": "-"}, UsageError, "stdin"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(tmp_path, monkeypatch, options, error, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(error, match=words):
        dataselect.report(Manifest(pa.table({})), **options)


def test_the_command_reads_a_piped_path_and_prints_the_pages(tmp_path):
    pool = put_parquet(tmp_path / "pool/0.parquet", {"text": ["one", "two"]})
    kept = dataselect.filter(pool, count=1).path
    assert cli("report", "-", "-o", tmp_path / "page.html", input=kept).stdout == f"{tmp_path}/page.html\n"
    assert cli("report", kept, pool, "-o", "-").stdout == (tmp_path / "page.html").read_text()

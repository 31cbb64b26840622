"""`mimic-train` and the verdict, on small pools with planted mistakes and tiny local models."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from colours import NAMES, photo, pixels
from pool_files import put, put_parquet, put_tar
from safetensors.torch import load_file, save_file

from dataselect.errors import DataselectError, UsageError
from dataselect.model_names import ModelSpec
from dataselect.stages.mimic import clip_scores, judge
from dataselect.stages.mimic_train import mimic_train
from dataselect.stages.run import open_run
from dataselect.text_encoders import ClipText, TextEncoder

COUNT = 160
TRUTH = np.arange(COUNT) % 8
WRONG = np.random.default_rng(0).random(COUNT) < 0.15
GIVEN = np.where(WRONG, (TRUTH + np.random.default_rng(1).integers(1, 8, COUNT)) % 8, TRUTH)
COMMAND = [sys.executable, "-m", "dataselect_cli", "mimic-train"]


@pytest.fixture(autouse=True)
def own_work_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASELECT_WORK", str(tmp_path / "work"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def put_shards(folder, **fields):
    for shard in range(2):
        rows = range(shard * COUNT // 2, (shard + 1) * COUNT // 2)
        members = {f"{row:03}.{name}": make(row) for row in rows for name, make in fields.items()}
        put_tar(folder / f"{shard}.tar", members)
    return folder


def put_labelled(folder, labels=GIVEN):
    return put_shards(folder, png=lambda row: photo(TRUTH[row], row), cls=lambda row: b"%d" % labels[row])


def put_captioned(folder, labels=GIVEN):
    caption = lambda row: f"a photo of a {NAMES[labels[row]]}.".encode()  # noqa: E731
    return put_shards(folder, png=lambda row: photo(TRUTH[row], row), txt=caption)


def vectors(width=16):
    generator = np.random.default_rng(2)
    return (generator.normal(size=(8, width))[TRUTH] + 0.4 * generator.normal(size=(COUNT, width))).astype(
        np.float32
    )


def put_vectors(path, labels=GIVEN, values=None):
    return put_parquet(path, {"vector": list(vectors()) if values is None else values, "label": labels})


def ask(question=judge, **options):
    with open_run("filter", (), options) as run:
        return question(run, run.catalog.everything())


def assert_mistakes_dropped(keep, slips=2):
    assert (keep == WRONG).sum() <= slips


def scores(outcome):
    return pq.read_table(outcome.summary["scores"])["mimic_score"].to_numpy()


def test_wrong_labels_are_dropped_and_a_second_verdict_imports_no_torch(tmp_path, clip):
    names = put(tmp_path / "names.txt", "\n".join(NAMES))
    outcome = mimic_train(put_labelled(tmp_path / "pool"), model=clip, class_names=names)
    verdict = ask(no_build=True)
    assert_mistakes_dropped(verdict.keep)
    assert verdict.summary["estimated_noise"] == pytest.approx(WRONG.mean(), abs=0.02)
    assert verdict.summary["retention_per_class"]["red"] == verdict.keep[GIVEN == 0].mean()
    assert verdict.summary["mean_score"] == pytest.approx(scores(outcome).mean(), rel=1e-4)
    again = (
        "import sys, dataselect; print(len(dataselect.filter(mimic=True).manifest), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", again], text=True).split() == [
        str(verdict.keep.sum()),
        "False",
    ]


def test_new_labels_train_again_without_the_backbone(tmp_path, clip):
    mimic_train(put_labelled(tmp_path / "pool"), model=clip)
    assert list(mimic_train(put_labelled(tmp_path / "pool", TRUTH), model=clip).summary["made"]) == [
        "mimic-train"
    ]
    assert ask().keep.all()


def test_broken_and_unlabelled_samples_get_no_score(tmp_path, clip):
    image = lambda row: b"not an image" if row == 3 else photo(TRUTH[row], row)  # noqa: E731
    pool = put_shards(tmp_path / "pool", png=image, cls=lambda row: b"%d" % (-1 if row == 1 else GIVEN[row]))
    assert mimic_train(pool, model=clip).summary["rejected"] == 1
    verdict = ask()
    assert np.flatnonzero(np.isnan(verdict.mimic_score)).tolist() == [1, 3] and not verdict.keep[[1, 3]].any()
    assert_mistakes_dropped(verdict.keep, slips=6)


@pytest.mark.parametrize("reference", ["fitted", "zero-shot", "trusted"])
@pytest.mark.parametrize("put_pool", [put_labelled, put_captioned])
def test_every_kind_of_reference_serves_both_tasks(tmp_path, clip, put_pool, reference):
    if reference == "trusted":
        reference = put_pool(tmp_path / "trusted", TRUTH)
    names = {"class_names": put(tmp_path / "names.txt", "\n".join(NAMES))} if put_pool is put_labelled else {}
    outcome = mimic_train(
        put_pool(tmp_path / "pool"), model=clip, reference=reference, batch_size=16, **names
    )
    assert outcome.summary["task"] == ("classify" if names else "clip")
    last = pq.read_table(outcome.summary["scores"])["score_5"].to_numpy()
    assert last[WRONG].mean() < last[~WRONG].mean()
    assert_mistakes_dropped(ask().keep, slips=6)


def test_the_clip_score_is_the_models_own_cosine(tmp_path, clip):
    import open_clip

    mimic_train(put_captioned(tmp_path / "pool"), model=clip)
    model = open_clip.create_model(f"local-dir:{clip}")
    images = (
        torch.tensor(np.stack([pixels(TRUTH[row], row) for row in range(COUNT)])).permute(0, 3, 1, 2) / 127.5
        - 1
    )
    texts = open_clip.tokenize([f"a photo of a {NAMES[label]}." for label in GIVEN], 8)
    expected = torch.cosine_similarity(model.encode_image(images), model.encode_text(texts))
    np.testing.assert_allclose(ask(clip_scores), expected.detach(), atol=0.03)


@pytest.mark.parametrize("text_config", [{}, {"proj_bias": True}, {"no_causal_mask": True}])
def test_captions_without_their_padding_embed_as_open_clip_does(clip, text_config):
    import open_clip

    config = json.loads((clip / "open_clip_config.json").read_text())["model_cfg"]
    config["text_cfg"] |= {"context_length": 21, **text_config}
    model = open_clip.CLIP(**config).eval()
    tower = ClipText(ModelSpec.parse(str(clip)), model)
    tower._tokenizer = open_clip.SimpleTokenizer(context_length=21)
    texts = ["", "a dog!(", "a red dog " * 3, "a red dog " * 30]
    expected = model.encode_text(tower._tokenizer(texts), normalize=True)
    torch.testing.assert_close(F.normalize(tower.embed(tower.tokenize(texts[:3]))), expected[:3])
    encoder = TextEncoder(tower, torch.device("cpu"))
    together = encoder.embed(tower.tokenize(texts))
    torch.testing.assert_close(together, expected, atol=0.05, rtol=0)
    assert torch.equal(encoder.embed(tower.tokenize(texts[1:2]))[0], together[1])


def test_a_saved_head_is_a_reference_whose_classes_are_matched_by_name(tmp_path):
    columns = {"vector": list(vectors()), "label": 7 - TRUTH}
    trusted = put_parquet(tmp_path / "a" / "0.parquet", columns, names={"label": NAMES[::-1]})
    saved = mimic_train(trusted, embeddings="vector", epochs=20).summary["model"]
    head = load_file(saved)
    logits = F.normalize(torch.tensor(vectors())) @ head["head.weight"].T + head["head.bias"]
    assert (logits.argmax(1).numpy() == 7 - TRUTH).all()
    mimic_train(
        put_vectors(tmp_path / "b" / "0.parquet", [NAMES[label] for label in GIVEN]),
        embeddings="vector",
        reference=saved,
    )
    assert_mistakes_dropped(ask().keep)


def test_vectors_come_from_tar_members_at_any_scale(tmp_path):
    def member(row):
        np.save(buffer := io.BytesIO(), vectors()[row] * (np.nan if row == 0 else 1e8))
        return buffer.getvalue()

    pool = put_shards(tmp_path / "pool", cls=lambda row: b"%d" % GIVEN[row], **{"vector.npy": member})
    assert mimic_train(pool, embeddings="vector").summary["samples"] == COUNT - 1
    assert_mistakes_dropped(ask().keep, slips=3)


def test_within_and_exclude_narrow_the_training(tmp_path):
    pool = put_vectors(tmp_path / "pool" / "0.parquet")

    def rows(name, count):
        return put(tmp_path / name, "shard,key\n" + "".join(f"0.parquet,{row}\n" for row in range(count)))

    outcome = mimic_train(pool, embeddings="vector", within=rows("in.csv", 120), exclude=rows("out.csv", 16))
    assert pq.read_table(outcome.summary["scores"])["key"].to_pylist() == [str(row) for row in range(16, 120)]


@pytest.mark.parametrize(
    ("put_pool", "train"),
    [(put_labelled, "all"), (put_labelled, "scratch"), (put_captioned, "all"), (put_captioned, "scratch")],
)
def test_a_whole_network_trains_and_then_serves_as_a_reference(tmp_path, clip, put_pool, train):
    pool, options = put_pool(tmp_path / "pool"), {"model": clip, "batch_size": 32}
    first = mimic_train(pool, train=train, learning_rate=1e-3 if train == "all" else 1e-2, **options)
    by_mlp = put_pool is put_captioned and train == "scratch"
    assert first.summary["layer"] == ("visual.transformer.resblocks.0.mlp.c_proj" if by_mlp else "head")
    before, after = (
        load_file(path)["visual.conv1.weight"].flatten()
        for path in (clip / "open_clip_model.safetensors", first.summary["model"])
    )
    assert not torch.equal(before, after) and (torch.cosine_similarity(before, after, 0) > 0.9) == (
        train == "all"
    )
    assert_mistakes_dropped(ask().keep, slips=6)
    if train == "all":
        second = mimic_train(
            pool, train="all", reference=first.summary["model"], layer="visual.conv1", epochs=1, **options
        )
        assert np.median(np.abs(scores(second))) > 0
        with pytest.raises(DataselectError, match="use --train all or scratch"):
            mimic_train(pool, reference=first.summary["model"], **options)


def test_a_timm_network_with_batch_norm_trains_from_scratch(tmp_path):
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 16, 16)}
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    outcome = mimic_train(
        put_labelled(tmp_path / "pool"), model=tmp_path / "model", train="scratch", layer="conv1", epochs=1
    )
    assert np.median(np.abs(scores(outcome))) > 0


@pytest.mark.parametrize("train", ["head", "scratch"])
def test_a_pool_of_texts_goes_through_a_hugging_face_encoder(tmp_path, train):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "very", *NAMES]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(words), max_position_embeddings=40, **sizes)
    ).save_pretrained(tmp_path / "bert")
    texts = ["very " * (row % 3) + f"{NAMES[TRUTH[row]]} " * (6 + row % 50) for row in range(COUNT)]
    pool = put_parquet(
        tmp_path / "pool" / "0.parquet", {"text": texts, "label": [NAMES[label] for label in GIVEN]}
    )
    mimic_train(pool, model=tmp_path / "bert", train=train)
    assert_mistakes_dropped(ask().keep, slips=3)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.random.default_rng(4).permutation(TRUTH) % 2, {}, "near chance"),
        (TRUTH * 0, {}, "Every sample has the label '0'"),
        (TRUTH * 0 - 1, {}, "No candidate .* has a label"),
        (GIVEN, {"embeddings": "absent"}, "its absent is missing"),
        (GIVEN, {"reference": "zero-shot"}, "needs class names"),
        (GIVEN, {"reference": "zeroshot"}, "--reference is fitted, zero-shot"),
        (GIVEN, {"reference": "absent.safetensors"}, "not a local file"),
    ],
)
def test_a_pool_that_cannot_be_judged_is_refused(tmp_path, labels, options, message):
    with pytest.raises(DataselectError, match=message):
        mimic_train(
            put_vectors(tmp_path / "pool" / "0.parquet", labels), **{"embeddings": "vector", **options}
        )


def test_bad_checkpoints_and_vectors_are_refused(tmp_path):
    pool, path = put_vectors(tmp_path / "pool" / "0.parquet"), tmp_path / "head.safetensors"
    for weight, message in ((torch.zeros(8, 16), "near chance"), (torch.ones(8, 5), r"needs \[8, 16\]")):
        save_file({"head.weight": weight}, path)
        with pytest.raises(DataselectError, match=message):
            mimic_train(pool, embeddings="vector", reference=path)
    with pytest.raises(DataselectError, match="not a safetensors file"):
        mimic_train(pool, embeddings="vector", reference=put(path, "text"))
    with pytest.raises(DataselectError, match="both 4 and 16"):
        mimic_train(
            put_vectors(tmp_path / "other" / "0.parquet", values=[*vectors()[1:], vectors(4)[0]]),
            embeddings="vector",
        )


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": float("nan")}, {"epochs": 0}, {"train": "x"}, {"reference": "a.pt"},
     {"layer": "blocks.0"}, {"layer": "blocks.0", "train": "all"}, {"embeddings": "v", "train": "all"}],
)  # fmt: skip
def test_wrong_usage_fails_before_the_pool_is_read(options):
    with pytest.raises(UsageError):
        mimic_train("no such pool", **options)


def test_a_dry_run_plans_and_writes_nothing(tmp_path, clip):
    plan = mimic_train(put_labelled(tmp_path / "pool"), model=clip, dry_run=True).summary["plan"]
    assert [step["stage"] for step in plan] == ["features", "mimic-train"] and not (
        tmp_path / "work"
    ).exists()


def test_a_killed_run_carries_on_to_the_same_result(tmp_path):
    pool, work = put_vectors(tmp_path / "pool" / "0.parquet"), tmp_path / "work"
    environment = {**os.environ, "DATASELECT_CHECKPOINT_SECONDS": "0"}
    with subprocess.Popen(
        [*COMMAND, pool, "--embeddings", "vector", "--epochs", "60", "-q"], env=environment
    ) as process:
        while process.poll() is None and not list(work.glob("mimic-train/*/checkpoint.npz")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not list(work.glob("mimic-train/*/result.json"))
    resumed, whole = (
        mimic_train(pool, embeddings="vector", epochs=60, work=folder)
        for folder in (work, tmp_path / "other")
    )
    assert Path(resumed.summary["model"]).read_bytes() == Path(whole.summary["model"]).read_bytes()
    np.testing.assert_array_equal(scores(resumed), scores(whole))


def test_two_processes_under_torchrun_weigh_a_batch_as_one_does(tmp_path, clip):
    pool, work = put_captioned(tmp_path / "pool"), tmp_path / "work"
    mimic_train(pool, model=clip, epochs=1)  # the features, so that neither process loads a model
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    options = ["--model", clip, "--batch-size", "31", "--json", "-q"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    printed = subprocess.check_output([*launch, *COMMAND[1:], pool, *options], env=environment, timeout=120)
    together = pq.read_table(json.loads(printed)["scores"])
    alone = pq.read_table(mimic_train(pool, model=clip, batch_size=31, work=work / "alone").summary["scores"])
    for column in ("score_5", "weight_5"):
        np.testing.assert_allclose(together[column], alone[column], atol=2e-3)

"""Training, measuring, applying and saving an SAE, on tokens made of planted atoms."""

import json
import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize

from dataselect.arrays import NoCheckpoint
from dataselect.devices import torch_threads
from dataselect.errors import DataselectError, UsageError
from dataselect.progress import Silent
from dataselect.sae import batches, trainer
from dataselect.sae.batches import Batches, hold_out, positions_of
from dataselect.sae.gradients import Weights
from dataselect.sae.metrics import cknna, measure
from dataselect.sae.model import OUTLIER, Sae, Scaler
from dataselect.sae.settings import FULL_TOKENS, KINDS, SaeSettings, plan_training, token_budget
from dataselect.sae.training import train_sae

WIDTH, PATCHES = 32, 64
ATOMS = normalize(torch.randn(48, WIDTH, generator=torch.Generator().manual_seed(0)))
SMALL = SaeSettings(latents=96, k=4, steps=600)


def planted(images, seed=0):
    """Each token is an offset plus three atoms."""
    rng = np.random.default_rng(seed)
    picks, sizes = (
        rng.integers(len(ATOMS), size=(images, PATCHES, 3)),
        rng.uniform(1, 2, (images, PATCHES, 3, 1)),
    )
    return (0.5 + (ATOMS[picks] * torch.from_numpy(sizes)).sum(2)).bfloat16()


def bits(tokens):
    return tokens.bfloat16().view(torch.int16).numpy()


def train(tokens, settings=SMALL, workers=1, checkpoint=None):
    return train_sae(
        bits(tokens), settings, torch.device("cpu"), workers, checkpoint or NoCheckpoint(), Silent()
    )


@cache
def trained(kind):
    return train(planted(200), replace(SMALL, kind=kind))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_finds_the_planted_atoms(kind):
    sae, metrics = trained(kind)
    assert (ATOMS @ sae.decoder.T).max(1).values.median() > 0.95
    assert metrics["normalised_mse"] < 0.2
    assert metrics["l0"] == pytest.approx(4, rel=0.15)
    assert (sae.threshold > 0) == (kind == "batchtopk")
    torch.testing.assert_close(sae.decoder.norm(dim=1), torch.ones(96))


@pytest.mark.parametrize("kind", KINDS)
def test_the_path_for_other_devices_trains_as_well(kind, monkeypatch):
    expected = trained(kind)[1]["normalised_mse"]
    monkeypatch.setattr(trainer.Trainer, "use_numba", False)
    sae, metrics = train(planted(200), replace(SMALL, kind=kind))
    assert not torch.equal(sae.encoder, trained(kind)[0].encoder)
    assert metrics["normalised_mse"] == pytest.approx(expected, abs=0.02)


class Recorder(NoCheckpoint):
    def __init__(self, start=None):
        self.start, self.states = start, []

    def load(self):
        return self.start

    def offer(self, state):
        self.states.append(state())


@pytest.mark.parametrize("kind", KINDS)
def test_neither_resuming_nor_workers_change_a_bit(kind, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_BYTES", 300_000)
    monkeypatch.setattr(trainer, "BLOCK", 64)
    tokens, settings, whole = planted(200), SaeSettings(kind, latents=700, k=2, steps=30), Recorder()
    sae, metrics = train(tokens, settings, 1, whole)
    assert (17 - whole.states[16]["last_fired"] > 3).any()  # AuxK is at work when the run is cut
    for done in (17, 30):
        resumed = Recorder(whole.states[done - 1])
        other, other_metrics = train(tokens, settings, 3, resumed)
        assert len(resumed.states) == 30 - done
        assert (other.to_bytes({}), other_metrics) == (sae.to_bytes({}), metrics)
    assert train(tokens, replace(settings, seed=1))[0].to_bytes({}) != sae.to_bytes({})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "tokens",
    [planted(1), planted(1).expand(9, -1, -1), planted(1)[:, :1], torch.ones(3, 4, WIDTH)],
    ids=["one image", "identical images", "one token", "constant tokens"],
)
def test_degenerate_pools_give_finite_metrics(kind, tokens):
    sae, metrics = train(tokens, SaeSettings(kind, steps=20))
    assert all(map(math.isfinite, metrics.values()))
    assert len(Sae.from_bytes(sae.to_bytes({}))[0].concepts(tokens.bfloat16())) == len(tokens)


def test_no_tokens_or_broken_ones_are_refused():
    tokens = planted(2)
    tokens[:, 5, 5] = torch.nan
    with pytest.raises(DataselectError, match="no images"):
        train(tokens[:0])
    with pytest.raises(DataselectError, match="not finite"):
        train(tokens)
    with pytest.raises(DataselectError, match="not finite"):
        trained("topk")[0].concepts(tokens)


def test_the_backbone_s_scale_does_not_reach_the_concepts():
    tokens, settings = planted(20), replace(SMALL, steps=20)
    small, large = (train(scaled, settings)[0].concepts(scaled) for scaled in (tokens, 1024 * tokens))
    assert np.array_equal(small.values, large.values)


def test_high_norm_tokens_neither_set_the_scale_nor_stay_large():
    tokens = planted(50).flatten(0, 1).float()
    spiked = tokens.clone()
    spiked[::50, 3] = 1000
    clean, robust = Scaler.fit(tokens), Scaler.fit(spiked)
    assert float(clean.apply(tokens).var(0).mean()) == pytest.approx(1, rel=0.01)
    assert float(robust.scale) == pytest.approx(float(clean.scale), rel=0.01)
    assert float(robust.apply(spiked).norm(dim=1).max()) == pytest.approx(OUTLIER * WIDTH**0.5)


def test_high_norm_tokens_are_counted_and_leave_the_atoms_to_be_found():
    tokens = planted(200)
    tokens[:, 0, 3] = 1000
    sae, metrics = train(tokens)
    assert metrics["outlier_share"] == 1 / PATCHES
    assert (ATOMS @ sae.decoder.T).max(1).values.median() > 0.95


@pytest.mark.parametrize("threshold", [0, 0.1, 5, 1000])
def test_batch_top_k_is_exact_whatever_the_last_cut_was(threshold):
    sae, settings, tokens = (
        trained("batchtopk")[0],
        replace(SMALL, kind="batchtopk"),
        planted(9).flatten(0, 1),
    )
    weights = Weights(sae.encoder, sae.bias, sae.decoder)
    learner = trainer.Trainer(settings, plan_training(settings, 1), sae.scaler, weights, 1)
    positive = learner.encode(tokens)[1].values
    learner.threshold = threshold
    least = positive.topk(settings.k * len(tokens)).values[-1]
    assert torch.equal(learner.prepare(tokens).codes.values, positive[positive >= least])


def test_metrics_equal_their_definitions():
    sae, tokens = trained("topk")[0], planted(40, seed=1)
    sae = replace(sae, bias=sae.bias.index_fill(0, torch.arange(24), -1e4))
    metrics = measure(sae, bits(tokens), np.arange(32), np.arange(32, 40), 2)
    held_out = tokens[:32].flatten(0, 1).float()
    codes, centre = sae.encode(held_out), sae.scaler.centre
    error = (sae.decode(codes) - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum()
    cosine = torch.cosine_similarity(sae.decode(codes) - centre, held_out - centre).mean()
    assert metrics["normalised_mse"] == pytest.approx(float(error), rel=1e-3)
    assert metrics["cosine"] == pytest.approx(float(cosine), rel=1e-3)
    assert metrics["l0"] == pytest.approx(len(codes.values) / len(held_out), rel=1e-3)
    assert metrics["dead_share"] == pytest.approx(1 - len(np.unique(sae.concepts(tokens).latents)) / 96)
    assert metrics["dead_share"] >= 0.25


def test_a_small_held_out_set_does_not_make_rare_latents_dead():
    tokens = bits(planted(200))
    few, many = (measure(trained("topk")[0], tokens, np.arange(n), np.arange(n, 200), 1) for n in (1, 50))
    assert few["unused_share"] > many["unused_share"] + 0.1
    assert few["dead_share"] == pytest.approx(many["dead_share"], abs=0.02)


def test_cknna_equals_its_formula():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 6))
    first, second = (p @ p.T for p in (points, points + rng.normal(size=points.shape)))

    def align(a, b):
        total = 0
        for i in range(40):
            near_a, near_b = ([j for j in np.argsort(-m[i]) if j != i][:10] for m in (a, b))
            total += sum((a[i, j] - a[i].mean()) * (b[i, j] - b[i].mean()) for j in near_a if j in near_b)
        return total

    expected = align(first, second) / math.sqrt(align(first, first) * align(second, second))
    assert cknna(torch.tensor(first), torch.tensor(second)) == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_concepts_are_maxima_of_a_dense_encoder(kind):
    sae, tokens = trained(kind)[0], planted(6, seed=2)
    scores = sae.scaler.apply(tokens) @ sae.encoder.T + sae.bias
    floor = scores.topk(sae.k + 1).values[..., -1:].relu() if kind == "topk" else sae.threshold
    expected = (scores * (scores > floor)).amax(1).numpy()
    close = np.isclose(sae.concepts(tokens).dense(range(6)), expected, rtol=0.02, atol=0.02)
    assert close.mean() > 0.98  # bf16 may swap scores that lie at the cut


@pytest.mark.parametrize("kind", KINDS)
def test_pooling_whole_blocks_of_images_gives_the_same_concepts(kind, gpu, monkeypatch):
    monkeypatch.setattr("dataselect.sae.model.BLOCK_SCORES", 1 << 20)
    sae, tokens = trained(kind)[0], planted(11, seed=2)
    found, expected = sae.to(gpu)._concepts_by_block(tokens), sae.concepts(tokens)
    assert len(found) == 11
    assert np.isclose(found.dense(range(11)), expected.dense(range(11)), rtol=0.02, atol=0.02).mean() > 0.98


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_s_concepts_do_not_depend_on_its_batch_or_thread(kind):
    sae, tokens = trained(kind)[0].to("cpu"), planted(12, seed=3)
    with torch_threads(1), ThreadPoolExecutor(3) as threads:
        alone = [concepts.dense([0])[0] for concepts in threads.map(sae.concepts, tokens.split(1))]
        assert np.array_equal(sae.concepts(tokens).dense(range(12)), alone)
    assert len(sae.concepts(tokens[:0])) == 0


def test_a_saved_sae_comes_back_the_same():
    sae, metadata = trained("batchtopk")[0], {"backbone": "tiny", "kind": "é\n"}
    loaded, found = Sae.from_bytes(sae.to_bytes(metadata))
    assert found == metadata
    assert loaded.to_bytes(found) == sae.to_bytes(metadata)
    assert np.array_equal(loaded.concepts(planted(3)).values, sae.concepts(planted(3)).values)


def test_other_files_are_refused_in_a_sentence():
    sae = trained("topk")[0]
    unsound = [replace(sae, bias=sae.bias[1:].clone()), replace(sae, k=0), replace(sae, bias=sae.bias / 0)]
    foreign = safetensors.torch.save({"weight": torch.ones(2)})
    for data in [b"", b"some text", sae.to_bytes({})[:-9], foreign, *(bad.to_bytes({}) for bad in unsound)]:
        with pytest.raises(DataselectError, match="not an SAE"):
            Sae.from_bytes(data)
    with pytest.raises(DataselectError, match="newer format 2"):
        Sae.from_bytes(safetensors.torch.save({}, {"dataselect.sae": json.dumps({"format": 2})}))


def test_an_epoch_takes_each_training_token_once_and_no_held_out_one(monkeypatch):
    tokens = bits(planted(42))
    monkeypatch.setattr(batches, "WINDOW_BYTES", 10 * tokens[0].nbytes)
    images, held_out = hold_out(42, np.random.default_rng(0))
    assert sorted([*images, *held_out]) == list(range(42))
    source = Batches(tokens, images, 128, seed=0)
    first, second = (np.concatenate([source.positions(step) for step in range(s, s + 20)]) for s in (0, 20))
    assert sorted(first) == sorted(second) == sorted(positions_of(images, PATCHES))
    assert len(set(first[:640] // PATCHES)) == 10
    assert set(first[:640]) != set(second[:640])


def test_a_mapped_file_is_not_copied(tmp_path):
    trained("topk")  # numba's compiler allocates too
    np.save(tmp_path / "tokens.npy", np.tile(bits(planted(10)), (200, 1, 8)))
    tokens = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    tracemalloc.start()
    train_sae(tokens, replace(SMALL, steps=3), torch.device("cpu"), 1, NoCheckpoint(), Silent())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tokens.nbytes / 5


def test_sizes_grow_with_the_pool_up_to_the_paper_s():
    plans = [plan_training(SaeSettings(), token_budget(256 * 4**power)) for power in range(14)]
    for size in ("latents", "batch"):
        assert [getattr(plan, size) for plan in plans] == sorted(getattr(plan, size) for plan in plans)
    full = plans[-1]
    assert (full.latents, full.batch, full.warmup, full.peak_rate, full.aux_k) == (
        16384,
        16384,
        500,
        1e-3,
        512,
    )
    assert full.steps * full.batch == pytest.approx(FULL_TOKENS, rel=0.001)
    assert full.dead_window * full.batch == pytest.approx(10_000_000, rel=0.01)
    assert plan_training(SaeSettings(), FULL_TOKENS // 196 * 196) == full  # whole images fall just short


def test_the_rate_warms_up_and_decays():
    plan = plan_training(SaeSettings(steps=600), 10**6)
    rates = np.array([plan.learning_rate(step) for step in range(600)]) / plan.peak_rate
    assert (np.diff(rates[: plan.warmup]) > 0).all()
    assert (np.diff(rates[plan.warmup :]) < 0).all()
    assert rates[[plan.warmup, -1]] == pytest.approx([1, 0], abs=1e-4)
    assert plan_training(SaeSettings(steps=1), 1).learning_rate(0) > 0


@pytest.mark.parametrize(
    "wrong", [{"kind": "x"}, {"latents": 65537}, {"k": 0}, {"k": 9, "latents": 8}, {"steps": 0}, {"seed": -1}]
)
def test_wrong_settings_name_their_option(wrong):
    with pytest.raises(UsageError, match=f"^--{next(iter(wrong))} "):
        SaeSettings(**wrong)


def test_settings_import_no_torch():
    code = "import sys, dataselect.sae.settings; sys.exit(bool({'torch', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

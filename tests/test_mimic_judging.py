"""The posterior, the decoys and the votes, on planted noise."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dataselect.errors import DataselectError, UsageError
from dataselect.mimic import decoys, experts, noise, posterior, votes
from dataselect.mimic.features import Standardiser
from dataselect.mimic.reference import classifier_reference, zero_shot_classifier
from dataselect.mimic.settings import VOTERS, parse_votes
from dataselect.progress import Silent

CPU = torch.device("cpu")
WIDTH = 32


def clusters(sizes, spread=1.0, seed=0):
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(len(sizes), WIDTH)).astype(np.float32)
    truth = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (
        centres[truth] + spread * generator.normal(size=(len(truth), WIDTH)).astype(np.float32),
        truth,
        centres,
    )


def flipped(truth, share, seed=1):
    generator, classes = np.random.default_rng(seed), truth.max() + 1
    other = (truth + generator.integers(1, classes, len(truth))) % classes
    return np.where(generator.random(len(truth)) < share, other, truth)


def judge(vectors, labels, names=None):
    standardiser = Standardiser.fit(vectors, CPU)
    opinion = None if names is None else zero_shot_classifier(torch.tensor(names), standardiser)
    return posterior.label_posterior(vectors, labels, standardiser, opinion).right


def f1(dropped, wrong):
    return 2 * (dropped & wrong).sum() / (dropped.sum() + wrong.sum())


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_random_flips_are_found_and_counted_without_class_names(share):
    vectors, truth, _ = clusters([60] * 10)
    labels = flipped(truth, share)
    right = judge(vectors, labels)
    assert f1(right < 0.5, labels != truth) > 0.95
    assert 1 - right.mean() == pytest.approx((labels != truth).mean(), abs=0.02)


@pytest.mark.parametrize("spread", [1.0, 2.5, 4.0])
@pytest.mark.parametrize("classes", [2, 20])
def test_a_clean_pool_is_kept_however_much_its_classes_overlap(spread, classes):
    vectors, truth, _ = clusters([800 // classes] * classes, spread)
    assert (judge(vectors, truth) < 0.5).mean() <= 0.02


def test_a_systematic_mix_up_of_classes_is_found():
    vectors, truth, _ = clusters([100] * 8)
    labels = np.where(np.random.default_rng(1).random(len(truth)) < 0.25, (truth + 1) % 8, truth)
    assert f1(judge(vectors, labels) < 0.5, labels != truth) > 0.9


def test_classes_whose_names_mislead_are_kept():
    vectors, truth, names = clusters([40] * 12, 1.5)
    names[:2], names[2:4] = names[[1, 0]], np.random.default_rng(5).normal(size=(2, WIDTH))
    labels = flipped(truth, 0.2)
    kept = judge(vectors, labels, names) >= 0.5
    assert kept[(labels == truth) & (truth < 4)].mean() > 0.95


def test_rare_classes_are_kept():
    vectors, truth, _ = clusters([200] * 5 + [1, 1, 2, 3, 5, 8])
    labels = np.where(truth < 5, flipped(truth, 0.15), truth)
    kept = judge(vectors, labels) >= 0.5
    assert kept[truth >= 5].mean() >= 0.9
    assert f1(~kept, labels != truth) > 0.9


def test_rows_outside_the_bounded_sample_are_judged_as_well(monkeypatch):
    monkeypatch.setattr(posterior, "SAMPLE_ROWS", 300)
    vectors, truth, _ = clusters([400] * 5 + [6])
    labels = np.where(truth < 5, flipped(truth, 0.2) % 5, truth)
    sample = posterior.choose_sample(labels, 0)
    assert len(sample) < 320 and (labels[sample] == 5).sum() == 6
    assert f1(judge(vectors.astype(np.float16), labels) < 0.5, labels != truth) > 0.95


def test_leaving_a_sample_out_in_closed_form_matches_refitting():
    vectors, truth, _ = clusters([15] * 6, 2.0)
    points, labels = torch.tensor(vectors - vectors.mean(0)), torch.tensor(truth)

    def fit(rows):
        shares = experts.Shares(labels[rows, None], torch.ones(len(rows), 1), 6)
        return experts.Discriminant(points[rows], points[rows].T @ points[rows], shares)

    everyone, outside = torch.arange(len(points)), torch.tensor([-1])
    refitted = torch.cat(
        [fit(everyone[everyone != row]).logits(points[[row]], outside) for row in range(len(points))]
    )
    closed, leaky = (
        fit(everyone).logits(points, members) for members in (everyone, outside.expand(len(points)))
    )
    error = lambda logits: (logits - refitted).log_softmax(1).std(1).mean()  # noqa: E731
    assert error(closed) < 0.05 * error(leaky)


@pytest.mark.parametrize("count", [2, 20, 700])
def test_neighbours_found_by_groups_are_those_of_all_pairs(count, monkeypatch):
    monkeypatch.setattr(experts, "fast_dtype", lambda device: torch.float32)  # bf16 has ties
    points, rows = torch.tensor(clusters([count + 1])[0]), torch.arange(count + 1)
    found = experts.Neighbors(points[:count], torch.eye(WIDTH), rows[:count])
    cosines = (F.normalize(points) @ F.normalize(points[:count]).T).fill_diagonal_(-2)
    members = torch.where(rows < count, rows, -1)
    nearest = cosines.gather(1, found.find(points, members))
    torch.testing.assert_close(nearest, cosines.topk(min(30, count - 1)).values)


def test_the_noise_models_gradient_matches_finite_differences():
    torch.manual_seed(0)
    tables = torch.randn(2, 50, 4), torch.randn(4), torch.rand(50), torch.rand(50, 4)
    logits, prior, chance, confusion = (table.double() for table in tables)
    evidence = noise.Evidence(logits, prior, torch.randint(4, (50,)), chance, confusion)
    point = np.array([1.0, 0.5, 0.2, 0.3])
    loss, gradient = noise._loss(point, evidence)
    np.testing.assert_allclose(
        [(noise._loss(point + d, evidence)[0] - loss) / 1e-6 for d in 1e-6 * np.eye(4)], gradient, atol=1e-4
    )


@pytest.mark.parametrize("refit", [True, False])
def test_a_reference_near_chance_is_refused(refit):
    vectors, truth, names = clusters([150] * 4)
    standardiser, labels = Standardiser.fit(vectors, CPU), np.random.default_rng(3).permutation(truth)
    opinion = zero_shot_classifier(torch.tensor(names), standardiser)
    with pytest.raises(DataselectError, match=r"near chance.*25\.0%"):
        classifier_reference(vectors, labels, standardiser, opinion, refit, 0, Silent())


def judge_captions(swapped, blur=1.0, count=600):
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(count, WIDTH, generator=generator)
    texts = images + blur * torch.randn(count, WIDTH, generator=generator)
    texts[:swapped] = texts[:swapped].roll(1, 0)
    images, texts = F.normalize(images), F.normalize(texts)
    return decoys.caption_posterior(lambda rows: (images[rows], texts[rows]), count)


@pytest.mark.parametrize("bank", [200, 4096])
def test_swapped_captions_are_found_without_a_threshold(bank, monkeypatch):
    monkeypatch.setattr(decoys, "BANK_ROWS", bank)
    assert f1(judge_captions(120) < 0.5, np.arange(600) < 120) > 0.9


@pytest.mark.parametrize("blur", [1.0, 4.0])
def test_right_captions_are_kept_even_when_the_model_matches_them_weakly(blur):
    assert (judge_captions(0, blur) < 0.5).mean() <= 0.03


def test_captions_that_match_nothing_are_refused():
    with pytest.raises(DataselectError, match="near chance"):
        judge_captions(600)


def epochs_of_weights(wrong):
    spread = np.random.default_rng(0).normal(size=(5, len(wrong)))
    return (np.where(wrong, 0.4, 1.15) + 0.2 * spread).astype(np.float32)


@pytest.mark.parametrize("voter", votes.VOTERS)
def test_each_voter_joined_over_epochs_separates_two_groups(voter, monkeypatch):
    monkeypatch.setattr(votes, "BLOCK_ROWS", 300)
    wrong = np.arange(1000) < 200
    probability = votes.keep_probability(epochs_of_weights(wrong), np.full(1000, 0.8, np.float32), [voter])
    assert f1(probability < 0.5, wrong) > 0.95


def test_kmeans_finds_the_split_that_scikit_learn_does():
    from sklearn.cluster import KMeans

    weights = epochs_of_weights(np.arange(500) < 150)[0]
    theirs = KMeans(2, n_init=5, tol=0, random_state=0).fit(weights[:, None])
    assert (
        votes.kmeans_voter(weights, 0, 0)(weights) != (theirs.labels_ == theirs.cluster_centers_.argmax())
    ).sum() <= 1


@pytest.mark.parametrize("epochs", [1, 5])
@pytest.mark.parametrize("equal", [False, True])
def test_votes_that_split_a_clean_pool_do_not_outweigh_the_reference(epochs, equal):
    weights = np.ones((5, 500), np.float32) if equal else epochs_of_weights(np.zeros(500, bool)) - 0.15
    assert votes.keep_probability(weights[:epochs], np.full(500, 0.99, np.float32), VOTERS).min() > 0.5


def test_voting_leaves_the_global_generators_alone():
    states = lambda: (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())  # noqa: E731
    before = states()
    votes.keep_probability(epochs_of_weights(np.arange(100) < 20), np.full(100, 0.8, np.float32), VOTERS)
    assert states() == before


def test_votes_are_parsed_into_one_order():
    assert parse_votes("Top-K, k-means") == ("kmeans", "topk") and parse_votes(None) == VOTERS
    with pytest.raises(UsageError, match="--votes must be one of"):
        parse_votes("gmm,coin")

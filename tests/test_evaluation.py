"""The maths of `evaluate`, each fast path against a plain one."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score

from dataselect.evaluation import probe as probes
from dataselect.evaluation.classes import Class, match_classes
from dataselect.evaluation.metrics import class_metrics, shares
from dataselect.evaluation.probe import fit_probe, unit
from dataselect.evaluation.retrieval import fit_matcher, hits, nearest
from dataselect.evaluation.subsets import random_like
from dataselect.evaluation.table import figure


def clusters(count=600, classes=5, width=24, noise=1.5):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    centres = random.normal(size=(classes, width)) + 5
    return (centres[labels] + noise * random.normal(size=(count, width))).astype(np.float16), labels


@pytest.mark.parametrize("size", [12, 400])
def test_the_streamed_probe_is_scikit_learns_ridge(monkeypatch, size):
    monkeypatch.setattr(probes, "BLOCK", 37)
    features, labels = clusters()
    rows = np.random.default_rng(1).permutation(len(labels))[:size]
    points = unit(features).astype(np.float64)
    plain = Ridge(probes.RIDGE * points[rows].var(0).sum()).fit(points[rows], np.eye(5)[labels[rows]])
    seen = np.unique(labels[rows])
    found = fit_probe(features, labels, rows)(features)
    np.testing.assert_allclose(found[:, seen], plain.predict(points)[:, seen], atol=2e-4)


def test_a_class_without_samples_is_never_predicted_even_from_one_sample():
    features, labels = clusters()
    assert 2 not in fit_probe(features, labels, np.flatnonzero(labels != 2)).predict(features)
    assert set(fit_probe(features, labels, np.array([7])).predict(features)) == {labels[7]}


def test_a_calibrated_probe_is_as_sure_as_it_is_right():
    features, labels = clusters(3000, noise=2.5)
    probe = fit_probe(features, labels, np.arange(300))
    calibrated = probe.calibrated(features[300:], labels[300:])
    assert (calibrated.predict(features) == probe.predict(features)).all()
    right = (probe.predict(features) == labels).mean()
    assert special.softmax(calibrated(features), 1).max(1).mean() == pytest.approx(right, abs=0.03)


def test_metrics():
    labels, predicted = np.array([0, 0, 0, 0, 3, 3]), np.array([0, 0, 0, 3, 3, 0])
    groups = np.array([0, 0, 2, 2, 2, -1])
    assert class_metrics(predicted, labels, groups) == pytest.approx(
        {
            "accuracy": 400 / 6,
            "balanced": 100 * balanced_accuracy_score(labels, predicted),
            "worst_group": 200 / 3,
        }
    )
    assert shares(groups, 4) == pytest.approx([200 / 6, 0, 50, 0])
    assert (figure([1.0]), figure([1.0, 2.0, 3.0])) == ("1.0", "2.0 ± 1.0")


def test_random_subsets_keep_the_class_counts_and_favour_no_sample():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 2, 3], [40, 10, 5]))
    rows = np.concatenate([np.flatnonzero(labels == 0)[:10], np.flatnonzero(labels == 2)[:5]])
    drawn = np.array([random_like(rows, 55, labels, seed) for seed in range(1000)])
    assert all(np.bincount(labels[each]).tolist() == [10, 0, 5] for each in drawn)
    assert (np.diff(drawn) > 0).all()
    np.testing.assert_allclose(
        np.bincount(drawn.ravel(), minlength=55) / 1000, np.array([0.25, 0, 0.5, 0])[labels], atol=0.06
    )
    assert len(set(random_like(rows, 55, None, 0))) == 15


def test_the_matcher_learns_from_the_pairs_and_not_from_a_shared_space():
    random = np.random.default_rng(0)
    meaning = random.normal(size=(700, 12))
    images, captions = (meaning @ random.normal(size=(12, width)) + 3 for width in (20, 30))

    def recall(images, captions):
        left, right = fit_matcher(images, captions, np.arange(500))
        return (nearest(left(images[500:]), right(captions[500:])) == np.arange(200)).mean()

    assert recall(images, captions) > 0.95
    assert recall(images, np.vstack([random.permutation(images[:500]), images[500:]])) < 0.1


def test_finding_an_equal_caption_or_another_caption_of_the_image_is_a_hit():
    images, captions = np.array([0, 0, 1, 2]), np.array([0, 1, 2, 2])
    assert hits(np.array([1, 2, 3, 0]), images, captions).tolist() == [True, False, True, False]


def numbers(*labels):
    return [Class(label) for label in labels]


def named(*names):
    return [Class(label, name) for label, name in enumerate(names)]


def folders(*names):
    return [Class(name, name) for name in names]


@pytest.mark.parametrize(
    ("pool", "test", "renamed", "expected"),
    [
        (numbers(0, 2, 5), numbers(2, 3, 5), False, [1, -1, 2]),
        (named("cat", "dog", "owl"), named("dog", "cat", "eel"), False, [1, 0, -1]),
        (named("cat", "dog", "owl"), named("cat", "dog", "eel"), False, [0, 1, -1]),
        (named("cat", "dog"), numbers(1), False, [1]),
        (numbers(0, 1), named("cat", "dog"), False, [0, 1]),
        (named("Sea lion", "dog"), folders("dog", "002.sea_lion"), False, [1, 0]),
        (numbers(0, 7, 10), folders("000", "007", "10"), False, [0, 1, 2]),
        (folders("10", "2"), numbers(2, 10), False, [1, 0]),
        (folders("cat", "dog"), numbers(0, 1), False, [-1, -1]),
        (named("crane", "dog", "crane"), named("crane", "dog", "crane"), False, [0, 1, 2]),
        (named("crane", "dog", "crane"), folders("crane"), False, [-1]),
        (folders("A+", "A-", "a"), folders("A-", "A+"), False, [1, 0]),
        (named("cat", "a puppy"), named("cat", "dog"), True, [0, 1]),
        (named("cat", "a puppy"), named("dog", "cat"), True, [-1, 0]),
        ([Class("n01", "tench"), Class("n02", "owl")], folders("n02"), True, [1]),
    ],
)
def test_test_classes_find_the_pools(pool, test, renamed, expected):
    assert match_classes(pool, test, renamed) == expected

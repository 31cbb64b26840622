"""The report's statistics and plots, against naive versions."""

import numpy as np
import pytest
from scipy import stats

from dataselect.arrays import Concepts
from dataselect.reporting import figures
from dataselect.reporting import tally as tallying
from dataselect.reporting.content import Gains, Retention
from dataselect.reporting.downstream import Fidelity, accuracy_by_kind
from dataselect.reporting.pictures import with_heat
from dataselect.reporting.plots import Axis
from dataselect.reporting.support import DRAWS
from dataselect.reporting.tally import TOP_SAMPLES, draw_subsets, tally


def long_tailed(samples=300, width=120, seed=0):
    """Values in float16, as they are stored, so there are ties. The last concept is dead."""
    generator = np.random.default_rng(seed)
    active = generator.random((samples, width)) < np.append(np.geomspace(0.9, 0.004, width - 1), 0)
    return (active * (0.25 + generator.exponential(size=active.shape).round(1))).astype(np.float16)


def measured(dense, kept, classes=None, pieces=1, workers=1):
    bits = draw_subsets(kept, classes, 0, np.zeros)
    order = np.random.default_rng(pieces).permutation(len(dense))
    blocks = [(rows, Concepts.from_dense(dense[rows])) for rows in np.array_split(order, pieces)]
    return tally(blocks, bits, dense.shape[1], workers), np.unpackbits(bits, axis=1).T.astype(bool)


def test_random_subsets_keep_each_class_count_and_favour_no_sample():
    classes = np.repeat([2, 0, 1, 3], [40, 100, 7, 3])
    kept = np.isin(np.arange(150), [*range(30), *range(40, 50), 147, 148, 149])
    members = np.unpackbits(draw_subsets(kept, classes, 0, np.zeros), axis=1).T.astype(bool)
    assert members.shape == (1 + DRAWS, 150) and (members[0] == kept).all()
    assert all(np.bincount(classes[row]).tolist() == [10, 0, 30, 3] for row in members)
    assert len(np.unique(members, axis=0)) == 1 + DRAWS
    assert stats.chisquare(members[1:, classes == 0].sum(0)).pvalue > 0.01
    assert (members != np.unpackbits(draw_subsets(kept, classes, 1, np.zeros), axis=1).T).any()


@pytest.mark.parametrize(("pieces", "workers"), [(1, 1), (17, 2)])
def test_one_pass_gives_what_the_definitions_give(pieces, workers, monkeypatch):
    monkeypatch.setattr(tallying, "BATCH_ROWS", 40)
    x = long_tailed().astype(np.float64)
    kept = x[:, 60:].sum(1) > np.quantile(x[:, 60:].sum(1), 0.7)
    support, members = measured(x, kept, np.arange(300) % 3, pieces, workers)
    own, *random = sums = np.array([x[rows].sum(0) for rows in members])
    assert np.allclose(support.subset, own, rtol=1e-5) and np.allclose(support.random, random, rtol=1e-5)
    assert (support.in_pool == (x > 0).sum(0)).all() and (support.in_subset == (x[kept] > 0).sum(0)).all()

    ordered = np.sort(random, axis=0)
    assert (support.kinds["enhanced"] == (own > ordered[-5] * 1.0001)).all()
    assert (support.kinds["reduced"] == (own < ordered[4] * 0.9999)).all()
    assert (sum(support.kinds.values()) == x.any(0)).all()

    effective = [np.exp(stats.entropy(row)) for row in sums]
    assert support.effective_number.value == pytest.approx(effective[0], rel=1e-5)
    assert support.effective_number.random == pytest.approx(np.mean(effective[1:]), rel=1e-5)
    prevalence = [np.average((x > 0).mean(0), weights=row) for row in sums]
    assert support.prevalence_ratio.value == pytest.approx(prevalence[0] / np.mean(prevalence[1:]), rel=1e-5)
    assert support.lost.value == (x.any(0) & (own == 0)).sum()
    assert (support.effective_number.side, support.prevalence_ratio.side) == (1, -1)

    for kind, side in (("enhanced", kept), ("reduced", ~kept)):
        for latent in range(x.shape[1]):
            best = [row for row in np.argsort(-x[:, latent], kind="stable") if side[row] and x[row, latent]]
            assert support.examples(kind, latent).tolist() == best[:TOP_SAMPLES]


def test_chance_puts_a_fortieth_of_the_concepts_on_each_side():
    generator = np.random.default_rng(0)
    support, _ = measured(generator.exponential(size=(200, 6000)), generator.permutation(200) < 60)
    assert support.kinds["enhanced"].mean() == pytest.approx(0.025, abs=0.006)
    assert support.kinds["reduced"].mean() == pytest.approx(0.025, abs=0.006)


def test_keeping_whole_classes_changes_no_concept():
    classes = np.arange(300) % 3
    support, _ = measured(long_tailed(), classes == 1, classes)
    assert not support.kinds["enhanced"].any() and not support.kinds["reduced"].any()
    assert support.effective_number.side == support.prevalence_ratio.side == 0
    assert support.most("enhanced", 3) == []
    assert figures.support_by_frequency(support).y.ticks() and figures.support_by_rarity(support).y.ticks()


def test_the_most_moved_concepts_are_the_planted_ones_and_no_twin_repeats():
    x, kept = long_tailed(), np.arange(300) < 90
    x[:, [100, 101, 102, 103]] = 0
    x[:20, 100], x[:20, 101], x[40:50, 102], x[200:230, 103] = 3, 2.9, 3, 3
    support, _ = measured(x, kept)
    assert set(support.most("enhanced", 2)) == {100, 102}
    assert support.most("reduced", 1) == [103]


def test_a_test_image_counts_under_the_kind_that_it_has_unusually_much_of():
    masses = {
        "enhanced": np.array([3.0, 3, 1, 1, 1, 1, 1]),
        "unchanged": np.array([20.0, 20, 20, 20, 20, 30, 30]),  # the largest everywhere
        "reduced": np.array([1.0, 1, 3, 3, 3, 1, 1]),
    }
    subset, random = np.array([1.0, 1, 0, 1, 0, 1, 0]), np.array([0.5, 0, 1, 1, 0.5, 1, 0])
    rows = accuracy_by_kind(masses, subset, random)
    assert [(row.kind, row.images) for row in rows] == [("enhanced", 2), ("unchanged", 2), ("reduced", 3)]
    assert (rows[0].subset, rows[0].random) == (100, 25)
    assert rows[2].error == pytest.approx(stats.sem([-100, 0, -50]))
    nothing_moved = {**masses, "enhanced": np.zeros(7), "reduced": np.zeros(7)}
    assert [(row.kind, row.images) for row in accuracy_by_kind(nothing_moved, subset, random)] == [
        ("unchanged", 7)
    ]


def test_fidelity_is_the_kl_from_the_original_and_the_points_lost():
    p, q = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]]), np.array([[0.5, 0.4, 0.1], [0.1, 0.2, 0.7]])
    found = Fidelity.of(np.log(p) + 3, np.log(q), np.array([0, 1]))
    assert found.kl == pytest.approx(stats.entropy(p, q, axis=1).mean())
    assert (found.top1, found.top1_drop) == (100, 50)


def test_retention_puts_the_least_kept_class_first():
    found = Retention.of(["a", "b", "c"], np.array([0, 0, 1, 1, 1, 2]), np.array([1, 1, 1, 0, 0, 0], bool))
    assert (found.names, found.kept.tolist(), found.total.tolist()) == (["c", "b", "a"], [0, 1, 2], [1, 3, 2])


@pytest.mark.parametrize("log", [False, True])
def test_every_axis_has_a_few_ticks_where_their_labels_say(log):
    generator = np.random.default_rng(0)
    for _ in range(200):
        values = 10 ** (generator.uniform(-6, 6) + generator.uniform(0, generator.choice([0, 1, 9]), 3))
        axis = Axis.around("", values, log, label=lambda value: f"{value:g}")
        assert 1 <= len(axis.ticks()) <= 7
        for at, label in axis.ticks():
            assert 0 <= at <= 100 and at == pytest.approx(100 * axis.place(float(label)), abs=0.01)


def test_a_plot_does_not_grow_with_the_ranking_and_passes_over_picks_without_a_gain():
    gains = np.concatenate([[np.nan] * 5, [np.inf], 1 / np.arange(1, 200_000)])
    line, rule = figures.gain_by_budget(Gains(gains, len(gains) // 4)).marks
    assert line.path.count(",") == figures.GAIN_STEPS and "nan" not in line.path
    assert rule.path == "M250,1000 250,0"


def test_heat_lights_its_own_corner_only():
    heat = np.zeros((4, 4))
    heat[0, 3] = 1
    lit = with_heat(np.full((32, 32, 3), 100, np.uint8), heat).astype(int).sum(-1)
    assert lit[2, 29] > 300 > lit[29, 2] == lit[2, 2] == lit[29, 29]

"""What the default picks from pools with something planted in them."""

from dataclasses import replace

import numpy as np
import pytest
from test_ranking import graph_of, rank

from dataselect.ranking.settings import RankSettings

KINDS, PER_KIND = 12, 20


def draw(kinds, random):
    """Each kind has a direction and a block of concepts; all share some more."""
    directions = np.random.default_rng(0).normal(size=(KINDS, 64))
    embeddings = directions[kinds] + 0.7 * random.normal(size=(len(kinds), 64))
    own = np.arange(KINDS * PER_KIND) // PER_KIND == kinds[:, None]
    x = (random.random(own.shape) < np.where(own, 0.7, 0.05)) * random.uniform(1, 3, own.shape)
    return x.astype(np.float32), embeddings.astype(np.float16)


def place(order, rows):
    """Where the first of `rows` stands."""
    return np.flatnonzero(np.isin(order, rows))[0]


def test_rare_kinds_get_more_than_their_share():
    kinds = np.repeat(np.arange(KINDS), [300, 200, 100, 50] + [6] * 8)
    kept = kinds[rank(RankSettings(), *draw(kinds, np.random.default_rng(1))).order[:70]]
    assert set(kept) == set(range(KINDS))  # a random tenth has each rare kind about half the time
    assert (kept >= 4).mean() > 1.5 * (kinds >= 4).mean()


def test_a_kind_of_three_is_found_among_crowds():
    kinds = np.repeat(np.arange(KINDS), [300, 200, 100, 50] + [3] * 8)
    kept = kinds[rank(RankSettings(), *draw(kinds, np.random.default_rng(1))).order[:67]]
    assert len(set(kept)) >= KINDS - 1  # a random tenth has about two of the eight


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("copies", [5, 40])
@pytest.mark.parametrize("options", [{"typical": 1}, {"typical": 0, "beta": 2}, {}])
def test_a_burst_of_copies_gains_nothing_from_being_its_own_neighbours(options, copies, noise):
    random = np.random.default_rng(2)
    x, embeddings = draw(np.repeat(np.arange(4), 60), random)
    x[-1], embeddings[-1] = x[-1] / 2, random.normal(size=64)  # a faint image that is like no other
    jitter = (noise * random.normal(size=(copies, 64))).astype(np.float16)
    with_burst = np.vstack([x, np.tile(x[-1], (copies, 1))]), np.vstack([embeddings, embeddings[-1] + jitter])
    burst = np.arange(len(x) - 1, len(x) + copies)
    settings = RankSettings(**options, regions=False)
    alone = place(rank(settings, x, embeddings).order, burst)
    discounted = place(rank(settings, *with_burst).order, burst)
    rewarded = place(rank(replace(settings, discount_copies=False), *with_burst).order, burst)
    assert discounted >= 0.9 * alone
    assert rewarded < discounted


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_of_near_copies_is_neither_lost_nor_given_its_share(seed):
    random = np.random.default_rng(seed)
    x, embeddings = draw(np.repeat(np.arange(5), [100] * 4 + [1]), random)
    jitter = (0.1 * random.normal(size=(100, 64))).astype(np.float16)
    crowded = np.vstack([x, np.tile(x[-1], (100, 1))]), np.vstack([embeddings, embeddings[-1] + jitter])
    order = rank(RankSettings(), *crowded).order
    assert 1 <= (order[:50] >= 400).sum() <= (order[:250] >= 400).sum() <= 7  # at random, 10 and 50


def test_rare_neighbours_do_not_take_all_of_a_crowds_picks():
    random = np.random.default_rng(0)
    x, embeddings = draw(np.repeat(np.arange(5), [100] * 4 + [1]), random)
    pairs = np.repeat(0.6 * random.normal(size=(3, 64)), 2, 0) + 0.35 * random.normal(size=(6, 64))
    around = np.vstack([pairs, 0.02 * random.normal(size=(100, 64))]).astype(np.float16) + embeddings[-1]
    rare = draw(np.repeat(np.arange(5, 8), 2), random)[0]
    pool = np.vstack([x[:-1], rare, np.tile(x[-1], (100, 1))]), np.vstack([embeddings[:-1], around])
    assert (rank(RankSettings(), *pool).order[:25] >= 406).any()


def test_samples_that_break_a_shortcut_are_picked_early():
    random = np.random.default_rng(3)
    labels = np.repeat(np.int32([0, 1]), 300)
    contexts = np.where(random.random(600) < 0.05, 1 - labels, labels)
    (x, embeddings), (background, direction) = draw(labels, random), draw(2 + contexts, random)
    order = rank(RankSettings(), x + background, embeddings + direction / 2, labels).order
    assert (contexts != labels)[order[:60]].mean() > 0.25


def test_without_labels_regions_find_a_common_concept_in_a_rare_place():
    random = np.random.default_rng(3)
    kinds = np.repeat(np.arange(2), 300)
    contexts = np.where(random.random(600) < 0.05, 1 - kinds, kinds)
    (x, embeddings), (background, _) = draw(kinds, random), draw(2 + contexts, random)

    def odd_share(**options):
        return (contexts != kinds)[
            rank(RankSettings(**options), x + background, embeddings).order[:120]
        ].mean()

    assert odd_share() > 0.15 > 0.08 > odd_share(regions=False)


def test_wrong_labels_are_not_taken_for_the_tail():
    random = np.random.default_rng(4)
    kinds = np.repeat(np.arange(KINDS, dtype=np.int32), 100)
    labels = np.where(
        random.random(len(kinds)) < 0.03, (kinds + random.integers(1, KINDS, len(kinds))) % KINDS, kinds
    )
    x, embeddings = draw(kinds, random)
    graph = graph_of(embeddings, labels)

    def wrong_kept(settings):
        return (labels != kinds)[rank(settings, x, embeddings, labels, graph).order[:360]].sum()

    assert wrong_kept(RankSettings()) < 0.3 * (labels != kinds).sum()
    assert wrong_kept(RankSettings(doubt_labels=False)) > 0.8 * (labels != kinds).sum()


@pytest.mark.parametrize("count", [1, 2, 64])
def test_a_region_of_one(count):
    x, embeddings = draw(np.minimum(np.arange(count), 1), np.random.default_rng(0))
    embeddings[1:] = embeddings[-1]
    ranking = rank(RankSettings(), x, embeddings)
    assert sorted(ranking.order) == list(range(count))
    assert (ranking.gains > 0).all()

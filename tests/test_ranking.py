"""The compiled lazy greedy against plain float64 versions of the formulas."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch

from dataselect.arrays import Concepts, Graph
from dataselect.errors import DataselectError, UsageError
from dataselect.graph.build import build_graph
from dataselect.graph.settings import GraphSettings
from dataselect.progress import Silent
from dataselect.ranking import baselines, greedy, paging, support
from dataselect.ranking.order import rank_by_score, rank_samples
from dataselect.ranking.regions import find_regions
from dataselect.ranking.settings import METHODS, PAPER_GRAPH, PAPER_RANK, UTILITIES, RankSettings
from dataselect.ranking.typical import turns_at_share, turns_by_confusion
from dataselect.ranking.utilities import log_gain, weighted_log_gain

PAPER = RankSettings(**PAPER_RANK)
FORMULAS = {
    "log": np.log1p,
    "sqrt": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "saturating": lambda z: z / (1 + z),
    "linear": lambda z: z,
}


def problem(seed=0, count=70, width=150):
    """Long-tailed concepts, and embeddings."""
    random = np.random.default_rng(seed)
    active = random.random((count, width)) < np.geomspace(0.8, 0.02, width)
    x = (active * random.exponential(2, (count, width))).astype(np.float32)
    return x, random.normal(0.5, 1, (count, 24)).astype(np.float16)


def graph_of(points, groups=None, **options):
    return build_graph(points, groups, GraphSettings(**options), torch.device("cpu"), 1, Silent())[0]


def rank(settings, x, embeddings, groups=None, graph=None, **options):
    inputs = {
        "concepts": Concepts.from_dense(x),
        "graph": graph or graph_of(embeddings, groups),
        "embeddings": embeddings,
    }
    needed = {name: inputs[name] for name in settings.needs}
    return rank_samples(settings, len(x), groups=groups, **needed, **options)


def naive_greedy(objectives, count, turns=None, keep=()):
    """`objectives` are functions of a list of samples."""
    order, gains = list(keep), [np.nan] * len(keep)
    while len(order) < count:
        value = objectives[0 if turns is None else int(turns[len(order)])]
        before = value(order)
        fresh = [-np.inf if sample in order else value([*order, sample]) - before for sample in range(count)]
        order.append(int(np.argmax(fresh)))
        gains.append(objectives[0](order) - objectives[0](order[:-1]))
    return order, gains


def edge_matrix(graph, k=None):
    """s_ti as a dense matrix."""
    matrix = np.zeros((len(graph.neighbors),) * 2)
    for t, (neighbors, similarities) in enumerate(zip(graph.neighbors, graph.similarities, strict=True)):
        for i, similarity in zip(neighbors[:k], similarities[:k], strict=True):
            if i >= 0:
                matrix[t, i] = similarity
    return matrix


def naive_evidence(x, graph, settings):
    x = x.astype(np.float64)
    x *= (x.sum(1).mean() / x.sum(1, keepdims=True)) ** settings.equal_mass
    a = edge_matrix(graph, settings.support_neighbors).clip(min=0)
    if settings.normalize_similarities:
        a /= a.sum(1, keepdims=True)
    return x, x + settings.beta * a.T @ x


def naive_reach(graph):
    return np.quantile(1 - graph.similarities[:, -1], 0.75)


def naive_distinctness(graph):
    return np.array([0.1 + ((s[0] + s[1]) / 2 - s[-1]) / naive_reach(graph) for s in graph.similarities])


def naive_typical(graph, rows):
    s, reach = edge_matrix(graph), naive_reach(graph)
    affinity = (np.where(s != 0, np.exp(4 * (s - 1) / reach), 0) + np.eye(len(s)))[np.ix_(rows, rows)]
    affinity /= np.sqrt(np.outer(affinity.sum(0), affinity.sum(0)))
    weights = naive_distinctness(graph)[rows]
    return lambda chosen: weights @ np.log1p(affinity[:, chosen].sum(1) / 0.02)


def assert_same(ranking, order, gains):
    assert ranking.order.tolist() == list(order)
    np.testing.assert_allclose(ranking.gains, gains, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"utility": utility} for utility in UTILITIES]
    + [
        {"beta": 0},
        {"beta": 2},
        {"normalize_similarities": False},
        {"support_neighbors": 1},
        {"equal_mass": 1},
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_the_papers_objective_is_ranked_as_a_naive_greedy_does(options, seed, monkeypatch):
    monkeypatch.setattr(support, "ROWS_PER_CALL", 16)
    settings = replace(PAPER, **options)
    x, embeddings = problem(seed)
    graph = graph_of(Concepts.from_dense(x), **PAPER_GRAPH)
    _, e = naive_evidence(x, graph, settings)
    expected = naive_greedy([lambda chosen: FORMULAS[settings.utility](e[chosen].sum(0)).sum()], len(x))
    assert_same(rank(settings, x, embeddings, graph=graph, workers=2), *expected)


@pytest.mark.parametrize("keep", [(), (41, 7, 23)])
@pytest.mark.parametrize(("typical", "utility"), [(None, "log"), (0.5, "log"), (0, "sqrt"), (1, "log")])
def test_the_default_is_ranked_as_a_naive_greedy_does(typical, utility, keep):
    settings = RankSettings(typical=typical, utility=utility, regions=False)
    x, embeddings = problem(2)
    graph = graph_of(embeddings)
    scaled, e = naive_evidence(x, graph, settings)
    weights = np.sqrt(x.shape[1] * scaled.sum(0) / scaled.sum())
    objectives = [
        lambda chosen: weights @ FORMULAS[utility](e[chosen].sum(0)),
        naive_typical(graph, range(70)),
    ]
    turns = turns_at_share(0.5 if typical is None else typical, len(x))
    expected = naive_greedy(objectives, len(x), turns, keep)
    assert_same(rank(settings, x, embeddings, keep=np.array(keep, int)), *expected)


@pytest.mark.parametrize("split", ["classes with their own graphs", "classes", "regions"])
def test_each_class_is_ranked_as_a_naive_greedy_does(split):
    settings = RankSettings(typical=0.5, doubt_labels=False)
    x, embeddings = problem(3)
    groups = np.arange(len(x), dtype=np.int32) % 2
    graph = graph_of(embeddings, groups, per_class="own" in split)
    scaled, e = naive_evidence(x, graph, settings)
    order = rank(settings, x, embeddings, None if split == "regions" else groups, graph).order
    if split == "regions":
        groups = find_regions(embeddings, 0, torch.device("cpu"), 1, np.zeros)
        claims = np.bincount(groups, naive_distinctness(graph))
        assert np.abs(np.bincount(groups[order[:30]]) - 30 * claims / claims.sum()).max() <= 0.5
    rows = np.flatnonzero(groups == 1)
    q = scaled[rows].sum(0) / scaled[rows].sum()
    weights = scaled.sum(0) / np.sqrt(np.where(q > 0, q, np.inf))
    objectives = [lambda chosen: weights @ np.log1p(e[rows[chosen]].sum(0)), naive_typical(graph, rows)]
    expected, _ = naive_greedy(objectives, len(rows), turns_at_share(0.5, len(rows)))
    assert order[groups[order] == 1].tolist() == rows[expected].tolist()


def test_the_paper_preset_without_support_reaches_apricots_objective_value():
    apricot = pytest.importorskip("apricot")
    x, embeddings = problem(4, count=120)
    theirs = apricot.FeatureBasedSelection(30, concave_func="log", optimizer="naive").fit(
        x.astype(np.float64)
    )
    ours = rank(replace(PAPER, beta=0), x, embeddings)
    value = np.log1p(x[theirs.ranking].sum(0, dtype=np.float64)).sum()
    assert ours.gains[:30].sum() == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("length", [0, 1, 7, 1001])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e30])
def test_the_fast_logarithms_are_exact_and_do_not_overflow(length, scale):
    random = np.random.default_rng(0)
    columns = random.permutation(2000)[:length].astype(np.uint16)
    values = (scale * random.exponential(1, length)).astype(np.float32)
    weights, inverse = random.random((2, 2000))
    logs = np.log1p(values * inverse[columns])
    assert log_gain(columns, values, inverse) == pytest.approx(logs.sum(), rel=1e-11)
    assert weighted_log_gain(columns, values, weights, inverse) == pytest.approx(
        weights[columns] @ logs, rel=1e-11
    )


def test_ties_go_to_the_earlier_sample():
    x, embeddings = problem(count=5)
    order = rank(replace(PAPER, beta=0), np.tile(x, (4, 1)), np.tile(embeddings, (4, 1))).order
    for first in range(5):
        assert order[order % 5 == first].tolist() == list(range(first, 20, 5))


def cosines(embeddings):
    unit = embeddings / np.linalg.norm(embeddings.astype(np.float64), axis=1, keepdims=True)
    return unit @ unit.T


@pytest.mark.parametrize("all_pairs", [True, False])
def test_facility_location_is_ranked_as_a_naive_greedy_does(all_pairs, monkeypatch):
    x, embeddings = problem(5)
    s = cosines(embeddings) + 1
    if not all_pairs:
        monkeypatch.setattr(baselines, "FULL_FACILITY_ROWS", 10)
        s = edge_matrix(graph_of(embeddings)) + np.eye(len(x))
    order, gains = naive_greedy([lambda chosen: s[:, chosen].max(1, initial=0).sum()], len(x))
    ranking = rank(RankSettings(method="facility"), x, embeddings)
    # Later, two samples that serve only each other tie, and rounding decides.
    assert ranking.order[:8].tolist() == order[:8]
    np.testing.assert_allclose(ranking.gains[:8], gains[:8], rtol=1e-5)


def test_k_center_takes_the_farthest_sample_each_time():
    x, embeddings = problem(6)
    order = rank(RankSettings(method="k-center"), x, embeddings).order
    s = cosines(embeddings)
    assert all(order[at] == s[:, order[:at]].max(1).argmin() for at in range(1, len(x)))
    assert rank(RankSettings(method="k-center", seed=1), x, embeddings).order[0] != order[0]


def test_k_center_refuses_a_class_that_would_take_hours(monkeypatch):
    monkeypatch.setattr(baselines, "K_CENTER_ROWS", 50)
    with pytest.raises(DataselectError, match="50 samples per class"):
        rank(RankSettings(method="k-center"), *problem())


def test_rarity_sums_inverse_prevalence():
    x, embeddings = problem()
    scores = (x > 0) @ (1 / np.maximum((x > 0).mean(0), 1e-9))
    assert_same(rank(RankSettings(method="rarity"), x, embeddings), np.argsort(-scores), -np.sort(-scores))


def test_random_follows_its_seed():
    first, again, other = (rank_samples(RankSettings(method="random", seed=s), 50).order for s in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()


def test_every_class_appears_before_any_twice_and_prefixes_keep_shares():
    sizes = np.array([1, 2, 50, 300, 1000])
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(5), sizes))
    classes = groups[rank_by_score(random.random(len(groups)), groups).order]
    assert sorted(classes[:5]) == [0, 1, 2, 3, 4]
    for count in range(100, len(groups), 13):
        assert np.abs(np.bincount(classes[:count]) - count * sizes / sizes.sum()).max() < 2


@pytest.mark.parametrize("method", METHODS)
def test_kept_rows_come_first_and_count_towards_their_class(method):
    x, embeddings = problem()
    groups = np.arange(len(x), dtype=np.int32) % 2
    ranking = rank(RankSettings(method=method), x, embeddings, groups, keep=np.array([8, 2, 8, 4]))
    assert ranking.order[:3].tolist() == [8, 2, 4]
    assert groups[ranking.order[3:6]].tolist() == [1, 1, 1]
    assert sorted(ranking.order) == list(range(len(x)))
    assert np.isnan(ranking.gains[:3]).all() and np.isfinite(ranking.gains[3:]).all()


def test_labels_are_ignored_without_per_class():
    x, embeddings = problem()
    graph, groups = graph_of(embeddings), np.arange(len(x), dtype=np.int32) % 3
    ranking = rank(RankSettings(per_class=False), x, embeddings, groups, graph)
    assert ranking.order.tolist() == rank(RankSettings(), x, embeddings).order.tolist()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["one", "identical", "blank", "classes of one", "all kept"])
def test_odd_pools_are_ranked_whole(method, kind):
    x, embeddings = problem(count=1 if kind == "one" else 25)
    if kind == "identical":
        x[:], embeddings[:] = x[0], embeddings[0]
    if kind == "blank":
        x[:], embeddings[::2] = 0, 0
    groups = np.arange(25, dtype=np.int32) if kind == "classes of one" else None
    keep = np.arange(25) if kind == "all kept" else None
    with np.errstate(all="raise"):
        ranking = rank(RankSettings(method=method), x, embeddings, groups, keep=keep)
    assert sorted(ranking.order) == list(range(len(x)))
    assert kind == "all kept" or np.isfinite(ranking.gains).all()


def test_discounted_bounds_keep_the_gain_over_random(monkeypatch):
    x, embeddings = problem(8, count=3000, width=400)
    settings, graph = replace(PAPER, beta=0), graph_of(embeddings)
    exact = rank(settings, x, embeddings, graph=graph).order
    monkeypatch.setattr(greedy, "EXACT_ROWS", 100)
    fast = rank(settings, x, embeddings, graph=graph).order
    assert sorted(fast) == list(range(len(x))) and fast.tolist() != exact.tolist()
    for count in (300, 900):
        best, reached, random = (
            np.log1p(x[rows[:count]].sum(0, float)).sum() for rows in (exact, fast, np.arange(3000))
        )
        assert reached - random >= 0.999 * (best - random)


class Killed(Exception):
    pass


class DyingCheckpoint:
    """Saves at every offer, and stops the run after each seventh."""

    def __init__(self):
        self.state, self.offers = None, 0

    def load(self):
        return self.state

    def offer(self, state):
        self.state = {name: array.copy() for name, array in state().items()}
        self.offers += 1
        if self.offers % 7 == 0:
            raise Killed


@pytest.mark.parametrize("method", ["coverage", "facility", "k-center"])
@pytest.mark.parametrize("classes", [1, 3])
def test_resuming_with_other_workers_gives_the_same_ranking(method, classes, monkeypatch):
    monkeypatch.setattr(greedy, "EXACT_ROWS", 100)  # the single class has its bounds discounted
    x, embeddings = problem(7, count=200)
    inputs = (RankSettings(method=method), x, embeddings, np.arange(len(x), dtype=np.int32) % classes)
    whole = rank(*inputs, keep=np.array([5]))
    monkeypatch.setattr(greedy, "EVALUATIONS_PER_CALL", 70 // classes)
    checkpoint, resumed = DyingCheckpoint(), None
    while resumed is None:
        try:
            resumed = rank(
                *inputs, keep=np.array([5]), checkpoint=checkpoint, workers=1 + checkpoint.offers % 2
            )
        except Killed:
            assert checkpoint.offers < 5000
    assert checkpoint.offers > 7
    np.testing.assert_array_equal(resumed.order, whole.order)
    np.testing.assert_array_equal(resumed.gains, whole.gains)


def test_evidence_can_live_in_mapped_files(tmp_path):
    def allocate(shape, dtype):
        return np.memmap(tmp_path / np.dtype(dtype).name, dtype, "w+", shape=shape)

    mapped = rank(RankSettings(), *problem(), allocate=allocate)
    assert mapped.order.tolist() == rank(RankSettings(), *problem()).order.tolist()
    # The evidence's latents and values, and the regions' sketches.
    assert {file.name for file in tmp_path.iterdir()} == {"uint16", "float32", "int16"}


def test_a_missing_neighbour_is_not_taken_for_the_last_sample():
    x, embeddings = problem(count=4)
    graph = Graph(np.full((4, 3), -1, np.int32), np.zeros((4, 3), np.float32))
    supported = rank(replace(PAPER, beta=2, normalize_similarities=False), x, embeddings, graph=graph)
    alone = rank(replace(PAPER, beta=0), x, embeddings)
    assert_same(supported, alone.order, alone.gains)


def test_typical_turns():
    assert turns_at_share(0.5, 5).tolist() == [True, False, True, False, True]
    assert [turns_at_share(share, 100).sum() for share in (0, 0.07, 0.3, 1)] == [0, 7, 30, 100]
    easy, hard = turns_by_confusion(0.02, 500), turns_by_confusion(0.3, 500)
    assert easy[:6].all() and easy.sum() == 12
    assert hard.mean() == pytest.approx(0.9, abs=0.01)


def test_activations_that_are_not_finite_are_refused():
    x, embeddings = problem()
    x[3, 3] = np.inf
    with pytest.raises(DataselectError, match="not finite"):
        rank(RankSettings(), x, embeddings)


def test_more_support_neighbours_than_the_graph_has_are_refused():
    with pytest.raises(UsageError, match="--neighbors 11"):
        rank(RankSettings(support_neighbors=11), *problem())


@pytest.mark.parametrize(
    "option",
    [
        {"method": "x"},
        {"utility": "x"},
        {"typical": 50},
        {"beta": -1},
        {"beta": np.nan},
        {"support_neighbors": 0},
    ],
)
def test_wrong_settings_name_their_option(option):
    with pytest.raises(UsageError, match="--" + next(iter(option)).replace("_", "-")):
        RankSettings(**option)


def test_small_classes_of_a_mapped_pool_are_fetched_ahead_and_ranked_alike(monkeypatch):
    asked, advise = [], paging.advise

    def watched(addresses, lengths, advice):
        assert advise(addresses, lengths, advice) == len(addresses)
        asked.extend(map(ctypes.string_at, addresses.tolist(), lengths.tolist()))

    monkeypatch.setattr(paging, "advise", watched)

    def mapped(array):
        """Not at the mapping's start, nor at a page's."""
        copy = np.ndarray(len(array) + 1000, array.dtype, mmap.mmap(-1, array.nbytes + 4000))[1000:]
        copy[:] = array
        return copy

    x, embeddings = problem(count=400)
    plain, groups = Concepts.from_dense(x), np.arange(400, dtype=np.int32) % 40
    on_disk = replace(plain, latents=mapped(plain.latents), values=mapped(plain.values))
    graph, _ = build_graph(embeddings, groups, GraphSettings(), torch.device("cpu"), 1, Silent())
    given = {"graph": graph, "embeddings": embeddings, "groups": groups}
    orders = [rank_samples(RankSettings(), 400, concepts=each, **given).order for each in (plain, on_disk)]
    assert np.array_equal(*orders)
    assert len(asked) == 2 * 400

    asked.clear()
    paging.read_concepts_ahead(on_disk, np.array([399]))
    assert asked[1].endswith(plain.values[plain.offsets[399] :].tobytes())

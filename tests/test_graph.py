from functools import partial

import numpy as np
import pytest
import torch

from dataselect.arrays import Concepts
from dataselect.errors import UsageError
from dataselect.graph import spaces
from dataselect.graph.approximate import IndexedSearch
from dataselect.graph.build import build_graph
from dataselect.graph.exact import search_few
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.leaders import Leaders
from dataselect.graph.links import LINKS, Links
from dataselect.graph.settings import GraphSettings
from dataselect.progress import Silent
from dataselect.work.scratch import Scratch

both_spaces = pytest.mark.parametrize("space", ["dense", "concepts"])


def clustered(count, width=48, seed=0, centres=20):
    """Non-negative and half zeros, so that it serves both spaces; exact in float16."""
    random = np.random.default_rng(seed)
    centers = random.normal(size=(centres, width))
    points = centers[random.integers(centres, size=count)] + random.normal(size=(count, width))
    return points.clip(min=0).astype(np.float16)


def build(points, space, groups=None, workers=1, **options):
    given = Concepts.from_dense(points.astype(np.float32)) if space == "concepts" else points
    settings = GraphSettings(space=space, **options)
    return build_graph(given, groups, settings, torch.device("cpu"), workers, Silent())


def naive(points, k, groups=None):
    unit = points.astype(np.float64)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    cosines = unit @ unit.T
    np.fill_diagonal(cosines, -np.inf)
    if groups is not None:
        cosines[groups[:, None] != groups] = -np.inf
    neighbors = np.argsort(-cosines, axis=1, kind="stable")[:, :k]
    similarities = np.take_along_axis(cosines, neighbors, 1)
    missing = np.isinf(similarities)
    return np.where(missing, -1, neighbors), np.where(missing, 0, similarities)


@pytest.fixture
def small_limits(monkeypatch):
    for space in (spaces.DenseSpace, spaces.ConceptSpace):
        monkeypatch.setattr(space, "exact_rows", 300)
        monkeypatch.setattr(space, "tile", 64)


@both_spaces
@pytest.mark.parametrize("per_class", [True, False])
def test_exact_search_across_tiles_equals_all_pairs(space, per_class, small_limits):
    points = clustered(400)
    groups = np.random.default_rng(0).permutation(np.repeat(np.int32([0, 1, 2, 4]), [1, 4, 95, 300]))
    graph, info = build(points, space, groups, exact=True, per_class=per_class)
    neighbors, similarities = naive(points, 10, groups if per_class else None)
    assert info == {"method": "exact", "recall": 1.0}
    np.testing.assert_array_equal(graph.neighbors, neighbors)
    np.testing.assert_allclose(graph.similarities, similarities, atol=1e-5)


@both_spaces
@pytest.mark.parametrize("linked_from", [0, 40_000])
def test_the_index_reaches_its_recall_and_reports_it(space, linked_from, small_limits, monkeypatch):
    monkeypatch.setattr("dataselect.graph.approximate.LINKED_FROM", linked_from)
    points = clustered(2000, centres=1000 if linked_from == 0 else 20)
    graph, info = build(points, space)
    neighbors, _ = naive(points, 10)
    recall = (graph.neighbors[:, :, None] == neighbors[:, None, :]).any(2).mean()
    assert info["method"] == "inverted-file"
    assert recall >= 0.95
    assert info["recall"] == pytest.approx(recall, abs=0.015)
    unit = points / np.linalg.norm(points.astype(np.float64), axis=1, keepdims=True)
    exact = np.einsum("rd,rkd->rk", unit, unit[graph.neighbors])
    np.testing.assert_allclose(graph.similarities, exact, atol=1e-5)


@both_spaces
def test_the_graph_does_not_depend_on_the_workers(space, small_limits):
    points, groups = clustered(900), np.repeat(np.int32([0, 1]), [200, 700])
    one, three = (build(points, space, groups, workers)[0] for workers in (1, 3))
    np.testing.assert_array_equal(one.neighbors, three.neighbors)
    np.testing.assert_array_equal(one.similarities, three.similarities)
    assert (groups[one.neighbors] == groups[:, None]).all()


@both_spaces
@pytest.mark.parametrize("count", [30, 400])
def test_identical_samples_find_others_and_never_themselves(space, count, small_limits):
    graph, info = build(np.repeat(clustered(1), count, 0), space)
    assert info["recall"] == 1
    assert (graph.neighbors >= 0).all()
    assert (graph.neighbors != np.arange(count)[:, None]).all()
    assert all(len(set(row)) == 10 for row in graph.neighbors.tolist())
    np.testing.assert_allclose(graph.similarities, 1, atol=1e-5)


def test_both_ways_of_keeping_the_best_scores_equal_a_sort():
    torch.manual_seed(0)
    dots, bias, queries = torch.randn(8, 300), torch.randn(290), torch.tensor([5, 0, 3])
    expected = (dots[:3, :290] + bias).topk(7).indices.sort().values
    for offer in (Leaders.offer_numba, Leaders.offer_torch):
        leaders = Leaders(6, 7, torch.device("cpu"))
        for start, end in ((0, 3), (3, 200), (200, 290)):
            offer(leaders, queries, dots[:, start:].contiguous(), bias[start:end], start)
        assert leaders.ids[queries].sort().values.tolist() == expected.tolist()
        assert (leaders.ids[[1, 2, 4]] == -1).all()


@pytest.mark.parametrize(("probes", "room"), [(0, 20), (2, 20), (0, 300)])
def test_a_walk_ends_where_no_link_leads_to_another_sample_within_its_margin(probes, room):
    space, ids = spaces.DenseSpace(clustered(3000, centres=1000)), np.arange(40)
    index = InvertedFile(space, np.arange(3000), np.random.default_rng(0), torch.device("cpu"), 1, np.zeros)
    index.dtype, index.centroids = torch.float32, index.centroids.float()
    links, vectors = Links(index, 2, np.zeros), index.vectors.double().numpy()
    leaders = index.search(index.vectors[ids], probes, room) if probes else Leaders(40, room, index.device)
    links.follow(ids, leaders, 3)
    for query, found in zip(ids, leaders.ids.numpy(), strict=True):
        found = found[found >= 0]
        met = np.setdiff1d([*found, *links.table[found].ravel()], -1)
        distances = np.square(vectors[met] - vectors[query]).sum(1)
        within = (distances < (1 + room / 1024) * np.sort(distances)[3]).sum()
        assert sorted(found) == sorted(met[distances.argsort()[: np.clip(within, max(9, room // 16), room)]])
        assert all(query in links.table[back, :LINKS] for back in links.table[query, LINKS:] if back >= 0)
    assert (links.table[:, LINKS] >= 0).mean() > 0.5
    assert room == 20 or len(set((leaders.ids >= 0).sum(1).tolist())) > 5


def test_a_few_queries_find_the_same_with_the_members_shared_out(small_limits):
    points, queries = clustered(2 * 32 * 64 + 3), np.array([0, 2047, 2048, 4098, 0])
    found = search_few(spaces.DenseSpace(points), np.arange(len(points)), queries, 10, torch.device("cpu"), 2)
    np.testing.assert_array_equal(found.neighbors, naive(points, 10)[0][queries])


def test_a_sketch_of_concepts_is_the_dense_product():
    points, rows = clustered(200), np.array([7, 3, 199, 3])
    space = spaces.ConceptSpace(Concepts.from_dense(np.tile(points.clip(0), 5)), 0)
    expected = space.unit(rows) @ torch.from_numpy(space.projection)
    assert expected.shape[1] > spaces.SLAB_AXES
    torch.testing.assert_close(space.sketch(rows), expected)


def test_embeddings_that_all_point_one_way_keep_their_recall(small_limits):
    assert build(clustered(2000) / 16 + 2, "dense")[1]["recall"] >= 0.95


@pytest.mark.parametrize("exact", [True, False])
def test_a_search_carries_on_from_its_checkpoint(exact, small_limits, tmp_path, monkeypatch):
    class Killed(Scratch):
        def offer(self, state):
            super().offer(state)
            raise KeyboardInterrupt

    monkeypatch.setenv("DATASELECT_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(IndexedSearch, "tile", 256)
    points, settings = clustered(600), GraphSettings(exact=exact)
    search = partial(build_graph, points, None, settings, torch.device("cpu"), 1, Silent(), np.zeros)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            search(Killed(tmp_path))
    assert Scratch(tmp_path).load()["done"].sum() == 2 * (64 if exact else 256)
    np.testing.assert_array_equal(search(Scratch(tmp_path))[0].neighbors, search()[0].neighbors)


@both_spaces
def test_rows_without_a_direction_stand_apart(space):
    points = clustered(8)
    points[2], points[5, 0] = 0, np.nan
    graph, _ = build(points, space)
    assert (graph.neighbors[[2, 5]] == -1).all()
    assert not np.isin(graph.neighbors, [2, 5]).any()
    assert (graph.neighbors[0] >= 0).sum() == 5
    assert (graph.similarities[graph.neighbors < 0] == 0).all()


@both_spaces
@pytest.mark.parametrize("count", [0, 1])
def test_a_pool_too_small_for_neighbours(space, count):
    graph, _ = build(clustered(count), space)
    np.testing.assert_array_equal(graph.neighbors, np.full((count, 10), -1))


def test_a_read_only_mapped_file_is_searched_as_it_is(tmp_path):
    points = clustered(50)
    np.save(tmp_path / "points.npy", points)
    graph, _ = build(np.load(tmp_path / "points.npy", mmap_mode="r"), "dense")
    np.testing.assert_array_equal(graph.neighbors, naive(points, 10)[0])


@pytest.mark.parametrize("option", [{"neighbors": 0}, {"neighbors": 10**6}, {"space": "x"}, {"seed": -1}])
def test_wrong_settings_name_their_option(option):
    with pytest.raises(UsageError, match=f"--{next(iter(option))}"):
        GraphSettings(**option)

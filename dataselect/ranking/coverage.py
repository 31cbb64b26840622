"""The default method: concept coverage with local support, in turn with typical picks."""

import numpy as np

from dataselect.arrays import Allocate, Concepts, Graph
from dataselect.jit import kernel
from dataselect.ranking.edges import Bursts, reach, subgraph
from dataselect.ranking.greedy import Turns
from dataselect.ranking.labels import Agreement
from dataselect.ranking.objectives import Coverage
from dataselect.ranking.paging import read_concepts_ahead
from dataselect.ranking.settings import UTILITIES, RankSettings
from dataselect.ranking.support import equal_mass_scales, evidence, mixing_matrix
from dataselect.ranking.typical import (
    UNLABELLED_SHARE,
    distinctness,
    turns_at_share,
    turns_by_confusion,
    typical_objective,
)

SCATTERED = 16  # a class with under one in this many samples has its rows fetched ahead


def concept_weights(in_pool: np.ndarray, in_class: np.ndarray) -> np.ndarray:
    """w_c = p_c / √q_c, for a concept's share p of the pool's activation and q of the class's.

    What is common in the pool and scarce in a class is a context that a model could take for a sign of
    other classes. What is scarce everywhere is more often noise: where q = p, w_c = √p_c, so the tail
    gets more than its share, but less than the head. A concept of average share weighs 1.
    """
    return in_pool * np.sqrt(len(in_pool) / np.where(in_class > 0, in_class, np.inf))


@kernel()
def _column_sums(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    width: int,
    rows: np.ndarray,
    scales: np.ndarray,
) -> np.ndarray:
    sums = np.zeros(width)
    for row in rows:
        for at in range(offsets[row], offsets[row + 1]):
            sums[latents[at]] += scales[row] * values[at]
    return sums


class CoverageMethod:
    """Holds what the classes share, and makes each one's objectives."""

    def __init__(
        self,
        settings: RankSettings,
        concepts: Concepts,
        graph: Graph | None,
        agreement: Agreement | None,
        workers: int,
        allocate: Allocate,
    ) -> None:
        count = len(concepts)
        self.settings, self.concepts, self.agreement = settings, concepts, agreement
        self.graph = graph or Graph(np.zeros((count, 0), np.int32), np.zeros((count, 0), np.float32))
        self.reach = reach(self.graph)
        self.bursts = Bursts.find(self.graph, self.reach) if settings.discount_copies else Bursts.none(count)
        trust = agreement.trust if agreement and settings.doubt_labels else 1
        self.distinctness = trust * distinctness(self.graph, self.reach, self.bursts)
        scales = equal_mass_scales(concepts, settings.equal_mass)
        self.mixing = mixing_matrix(settings, trust * scales, self.graph, self.bursts)
        self.workers, self.allocate = workers, allocate
        self.counted = scales * self.bursts.shares
        self.in_pool = self._prevalence(np.arange(count)) if settings.weigh_concepts else None

    def _prevalence(self, rows: np.ndarray) -> np.ndarray:
        x = self.concepts
        sums = _column_sums(x.offsets, x.latents, x.values, x.width, rows, self.counted)
        return sums / (sums.sum() or 1)

    def _coverage(self, rows: np.ndarray) -> Coverage:
        e, places, utility = self.concepts, rows, UTILITIES.index(self.settings.utility)
        if SCATTERED * len(rows) < len(e):
            read_concepts_ahead(e, rows if self.mixing is None else self.mixing.sources_of(rows))
        if self.mixing is not None:
            e, places = evidence(self.mixing, e, rows, self.workers, self.allocate), np.arange(len(rows))
        weights = (
            np.zeros(0) if self.in_pool is None else concept_weights(self.in_pool, self._prevalence(rows))
        )
        return Coverage(
            places, e.offsets, e.latents, e.values, utility, weights, np.zeros(e.width), np.ones(e.width)
        )

    def _typical_turns(self, count: int) -> np.ndarray:
        if self.settings.typical is not None:
            return turns_at_share(self.settings.typical, count)
        if self.agreement is None:
            return turns_at_share(UNLABELLED_SHARE, count)
        return turns_by_confusion(self.agreement.confusion, count)

    def __call__(self, rows: np.ndarray) -> Turns:
        if self.settings.typical == 0:
            return Turns(self._coverage(rows), falls_evenly=True)
        typical = typical_objective(subgraph(self.graph, rows), self.reach, self.distinctness[rows])
        return Turns(self._coverage(rows), typical, self._typical_turns(len(rows)), falls_evenly=True)

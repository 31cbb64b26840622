"""The parts of a report that follow an `evaluate`: its tables, and a closer look at some test images."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dataselect.reporting.content import Content, Evidence
from dataselect.reporting.downstream import Fidelity, KindAccuracy, accuracy_by_kind
from dataselect.reporting.support import Support
from dataselect.stages.catalog import Selection
from dataselect.stages.evaluate_results import Evaluation, last_evaluation
from dataselect.stages.evaluate_test_set import classes_of
from dataselect.stages.mimic_inputs import having
from dataselect.stages.report_cams import add_cams
from dataselect.stages.report_concepts import PoolConcepts, concept_blocks
from dataselect.stages.report_subset import Subset
from dataselect.stages.run import Run
from dataselect.stages.store import Store
from dataselect.work.parts import Row, block

if TYPE_CHECKING:
    from torch import Tensor

    from dataselect.sae.model import Sae

PROBE_IMAGES = 2048
MOST_STORED = 10_000  # of a larger pool, finding the images' stored tokens takes longer than the backbone


def add_evaluation(content: Content, subset: Subset, concepts: PoolConcepts | None, test_images: int) -> None:
    if (evaluation := last_evaluation(subset.run, subset.rows)) is None:
        content.absent["Evaluation"] = "No evaluate has scored this subset of the pool as it is now."
        return
    tables = [table for table in (evaluation.table, evaluation.group_table) if table]
    content.evidence = evidence = Evidence(tables, evaluation.summary)
    if (found := evaluation.test_set(subset.run)) is None:
        content.absent["Test images"] = "The test set has gone or changed since evaluate."
        return
    add_cams(content, evidence, evaluation, *found)
    if concepts is None:
        return
    test = TestSample.look(concepts, evaluation, *found, test_images)
    evidence.sampled = len(test.places)
    evidence.by_kind = test.by_kind(content.support) if content.support else []
    if evaluation.task == "classify":
        content.fidelity = test.fidelity()
    else:
        content.absent["Downstream fidelity"] = "It needs a classifier, and the evaluation is of captions."


@dataclass(frozen=True, eq=False)
class TestSample:
    """Some of the scored test images, as the manifest's backbone and SAE see them."""

    concepts: PoolConcepts
    evaluation: Evaluation
    store: Store
    drawn: np.ndarray  # positions among the scored images

    @classmethod
    def look(
        cls, concepts: PoolConcepts, evaluation: Evaluation, side: Run, scored: Selection, count: int
    ) -> "TestSample":
        drawn = _draw(len(scored), count, side.seed)
        store = concepts.store(side, "test-concepts", scored.only(drawn))
        concepts.fill(store, _test_columns)
        return cls(concepts, evaluation, store, drawn)

    @cached_property
    def places(self) -> np.ndarray:
        return self.drawn[self.store.usable]

    def by_kind(self, support: Support) -> list[KindAccuracy]:
        masses = {kind: np.zeros(len(self.places)) for kind in support.kinds}
        for positions, found in concept_blocks(self.store, len(support.subset)):
            images = np.repeat(positions, np.diff(found.offsets))
            for kind, mask in support.kinds.items():
                masses[kind] += np.bincount(images, found.values * mask[found.latents], len(self.places))
        right = (self.evaluation.right(kind).mean(0)[self.places] for kind in ("subset", "random"))
        return accuracy_by_kind(masses, *right)

    def fidelity(self) -> Fidelity:
        """The SAE codes patches only, so the classifier is a probe on their mean, fitted on the pool."""
        from dataselect.evaluation.probe import fit_probe

        run = self.concepts.run
        classes, known = classes_of(labelled := having(run.catalog.with_images(), "label"))
        drawn = _draw(len(labelled), PROBE_IMAGES, run.seed)
        store = self.concepts.store(run, "patch-means", labelled.only(drawn))
        self.concepts.fill(store, lambda _, tokens: {"mean": _mean(tokens)}, len(labelled) <= MOST_STORED)
        probe = fit_probe(_matrix(store, "mean"), known[drawn][store.usable], classes=len(classes))
        original, rebuilt = (_matrix(self.store, column) for column in ("mean", "rebuilt"))
        labels = self.evaluation.labels[self.places]
        probe = probe.calibrated(original, labels)
        return Fidelity.of(probe(original), probe(rebuilt), labels)


def _draw(total: int, count: int, seed: int) -> np.ndarray:
    """Ascending positions. A larger draw holds a smaller one, whose rows are stored already."""
    return np.sort(np.random.default_rng(seed).permutation(total)[:count])


def _test_columns(sae: "Sae", tokens: "Tensor") -> Row:
    found, rebuilt = sae.concepts(tokens[None]), sae.decode(sae.encode(tokens))
    return {
        "latents": found.latents,
        "values": found.values,
        "mean": _mean(tokens),
        "rebuilt": _mean(rebuilt),
    }


def _mean(tokens: "Tensor") -> np.ndarray:
    """Each patch is normalised first, as by the final norm that these tokens have not been through."""
    from torch.nn.functional import layer_norm

    return layer_norm(tokens.float(), tokens.shape[-1:]).mean(0).cpu().numpy()


def _matrix(store: Store, column: str) -> np.ndarray:
    positions, parts = zip(*((at, block(table[column])) for at, table in store.parts([column])), strict=True)
    return np.concatenate(parts)[np.argsort(np.concatenate(positions))]

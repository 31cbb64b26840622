"""`encode`: each sample's concepts and dense embedding, straight from the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import numpy as np

from dataselect.arrays import Allocate, Concepts
from dataselect.errors import DataselectError
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope
from dataselect.stages.extract import token_store
from dataselect.stages.options import Options, Outcome, Source
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import Run, command, open_run
from dataselect.stages.store import Store
from dataselect.stages.train_sae import load_sae, sae_step
from dataselect.work.parts import Row, flat
from dataselect.work.plan import Step
from dataselect.work.results import Result

if TYPE_CHECKING:
    from torch import Tensor

CONCEPT_BYTES = 3600  # per image: about 900 latents as uint16 and float16
# The temporary files of a stage that reads these, as multiples of the stored rows.
CONCEPT_COPIES = 1.5  # values are widened to float32
EMBEDDING_COPIES = 0.5  # a sixth of a row, and two more copies in an index


@command
def encode(source: Source = (), **options: Unpack[Options]) -> Outcome:
    """Compute concepts and an embedding for every sample that lacks them."""
    with open_run("encode", source, options) as run:
        encoded = Encoded.describe(run, Recipe.remembered(run), Scope().candidates(run))
        run.make(encoded.step)
        usable = encoded.store.usable
        run.report_rejects(int((~usable).sum()))
        return run.outcome(run.work.path / "encode", encoded=int(usable.sum()))


@dataclass(frozen=True)
class Encoded:
    """The concepts and embeddings of some samples. Read them once `step` is made."""

    store: Store
    step: Step
    sae: Step

    @classmethod
    def describe(cls, run: Run, recipe: Recipe, selection: Selection) -> "Encoded":
        sae, model = sae_step(run, recipe), recipe.extract.model
        store = Store(run, Result("encode", 1, model.identity, {"SAE": sae.result.fingerprint}), selection)

        def fill() -> None:
            from dataselect.stages.viewing import Viewer

            viewer = Viewer(run, model, _ConceptColumns(run, sae))
            viewer.fill(store, [token_store(run, model, selection)])

        return cls(store, store.step(fill, CONCEPT_BYTES + 2 * model.likely_shape()[1], [sae]), sae)

    def concepts(self, allocate: Allocate) -> Concepts:
        """The usable samples' rows, in pool order."""
        offsets = np.zeros(int(self.store.usable.sum()) + 1, np.int64)
        for positions, table in self.store.parts(["active"]):
            offsets[positions + 1] = flat(table["active"])[1]
        np.cumsum(offsets, out=offsets)
        latents, values = (allocate((int(offsets[-1]),), dtype) for dtype in (np.uint16, np.float32))
        for positions, table in self.store.parts(["latents", "values"]):
            lengths, stored = flat(table["latents"])
            targets = _spans(offsets[positions], lengths)
            latents[targets], values[targets] = stored, flat(table["values"])[1]
        return Concepts(offsets, latents, values, load_sae(self.store.run, self.sae).latents)


def _spans(starts: np.ndarray, lengths: np.ndarray) -> slice | np.ndarray:
    """The indices of spans laid end to end; a slice where they adjoin, as a whole shard's do."""
    if np.array_equal(starts[1:], starts[:-1] + lengths[:-1]):
        return slice(starts[0], starts[-1] + lengths[-1])
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class _ConceptColumns:
    def __init__(self, run: Run, step: Step) -> None:
        sae = load_sae(run, step)
        self._saes = {str(moved.encoder.device): moved for moved in map(sae.to, run.devices())}

    def __call__(self, tokens: "Tensor") -> Sequence[Row]:
        sae = self._saes[str(tokens.device)]
        if tokens.shape[-1] != sae.width:
            raise DataselectError(
                f"The SAE takes tokens of width {sae.width} and the backbone gives {tokens.shape[-1]}; "
                "run train-sae again."
            )
        concepts = sae.concepts(tokens)
        limits = np.finfo(np.float16)
        values = concepts.values.clip(limits.smallest_subnormal, limits.max).astype(np.float16)
        spans = map(slice, concepts.offsets, concepts.offsets[1:])
        return [
            {
                "active": np.array([span.stop - span.start], np.int32),
                "latents": concepts.latents[span],
                "values": values[span],
            }
            for span in spans
        ]

"""The concept parts of a report: support against random subsets, and heat maps of what moved most."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dataselect.arrays import Concepts
from dataselect.reporting.content import Concept, Content
from dataselect.reporting.support import Support
from dataselect.stages.catalog import Selection
from dataselect.stages.encode import Encoded
from dataselect.stages.extract import token_store
from dataselect.stages.recipe import Recipe
from dataselect.stages.report_gallery import Gallery
from dataselect.stages.report_subset import Subset
from dataselect.stages.run import Run
from dataselect.stages.store import Store
from dataselect.stages.train_sae import load_sae
from dataselect.work.parts import Row, flat
from dataselect.work.plan import missing
from dataselect.work.results import Result
from dataselect.work.scratch import allocate

if TYPE_CHECKING:
    from torch import Tensor

    from dataselect.sae.model import Sae

SHOWN = 6  # concepts of each kind


def recipe_of(described: Mapping[str, Any], remembered: Recipe) -> Recipe:
    """The backbone and SAE that a manifest's recipe names, or the one that it was filtered from."""
    if "extract" not in described:
        return recipe_of(described["within"], remembered) if described.get("within") else remembered
    sae = described.get("train-sae", {})
    extract = _updated(remembered.extract, described["extract"])
    return replace(remembered, extract=extract, sae=_updated(remembered.sae, sae), saved_sae=sae.get("saved"))


def _updated[Settings](settings: Settings, values: Mapping[str, Any]) -> Settings:
    return type(settings)(**{name: values.get(name, value) for name, value in vars(settings).items()})


def concept_blocks(store: Store, width: int) -> Iterator[tuple[np.ndarray, Concepts]]:
    """The usable samples' positions and concepts, a file at a time."""
    for positions, table in store.parts(["latents", "values"]):
        lengths, latents = flat(table["latents"])
        offsets, values = np.append(0, np.cumsum(lengths)), flat(table["values"])[1].astype(np.float32)
        yield positions, Concepts(offsets, latents, values, width)


@dataclass(frozen=True, eq=False)
class PoolConcepts:
    """The concepts of the samples that a manifest is compared with."""

    run: Run
    recipe: Recipe
    encoded: Encoded

    @classmethod
    def describe(cls, subset: Subset) -> "PoolConcepts":
        recipe = recipe_of(subset.manifest.recipe, Recipe.remembered(subset.run))
        return cls(subset.run, recipe, Encoded.describe(subset.run, recipe, subset.candidates))

    def make(self) -> None:
        """Looking at an old manifest must not bring its settings back for later commands."""
        run, step = self.run, self.encoded.step
        if self.recipe == Recipe.remembered(run):
            return run.make(step)
        replace(run, memory=None).make(step)
        if run.memory:  # so that `clean` spares them
            needs = {each.stage: each.result.name for each in missing([step], everything=True)}
            run.memory.write("report.concepts", {"needs": needs})

    @cached_property
    def usable(self) -> Selection:
        return self.encoded.store.selection.only(self.encoded.store.usable)

    @cached_property
    def sae(self) -> "Sae":
        return load_sae(self.run, self.encoded.sae)

    def add_to(self, content: Content, kept: np.ndarray, gallery: Gallery) -> None:
        """`kept` masks the usable samples."""
        metrics = self.run.work.summary(self.encoded.sae.result)
        content.sae = {**metrics, "latents": self.sae.latents, "backbone": self.recipe.extract.backbone}
        if kept.all():
            content.absent["Concept support"] = "The manifest keeps every sample; cut it with --ratio."
            return
        content.support = support = self._support(kept)
        shown = {
            kind: {each: self.usable.rows[support.examples(kind, each)] for each in support.most(kind, SHOWN)}
            for kind in ("enhanced", "reduced")
        }
        patches = self._patches([rows for each in shown.values() for rows in each.values()])
        for kind, examples in shown.items():
            content.concepts[kind] = [
                _concept(latent, rows, patches, gallery) for latent, rows in examples.items()
            ]

    def _support(self, kept: np.ndarray) -> Support:
        from dataselect.reporting.tally import draw_subsets, tally

        run, width = self.run, self.sae.latents
        with run.progress.task("compare", len(kept), "samples") as advance:
            bits = draw_subsets(kept, self.usable.classes(), run.seed, partial(allocate, run.work.path))
            return tally(concept_blocks(self.encoded.store, width), bits, width, run.workers, advance)

    def store(self, run: Run, name: str, selection: Selection) -> Store:
        """For more of what this SAE makes of some images."""
        family = self.encoded.store.family
        return Store(run, Result(name, 1, family.settings, family.inputs), selection)

    def fill(self, store: Store, columns: Callable[["Sae", "Tensor"], Row], stored: bool = True) -> None:
        """`columns` gives one image's row, from `stored` tokens where there are any."""
        from dataselect.stages.viewing import Viewer

        if store.done():
            return
        model = self.recipe.extract.model
        saes = {str(moved.encoder.device): moved for moved in map(self.sae.to, store.run.devices())}
        viewer = Viewer(store.run, model, lambda batch: [columns(saes[str(x.device)], x) for x in batch])
        viewer.fill(store, [token_store(store.run, model, store.selection)] if stored else [])

    def _patches(self, rows: Sequence[np.ndarray]) -> dict[int, Concepts]:
        """By catalog row, each patch's codes."""
        if not rows:
            return {}
        store = self.store(
            self.run, "heat-maps", Selection(self.run.catalog, np.unique(np.concatenate(rows)))
        )
        self.fill(store, _patch_codes)
        usable, patches = store.selection.only(store.usable).rows.tolist(), {}
        for positions, table in store.parts(["offsets", "latents", "values"]):
            for row, position in enumerate(positions):
                codes = {name: table[name][row].values.to_numpy() for name in table.column_names}
                patches[usable[position]] = Concepts(**codes, width=self.sae.latents)
        return patches


def _patch_codes(sae: "Sae", tokens: "Tensor") -> Row:
    codes = sae.encode(tokens)
    offsets, latents, values = (part.cpu().numpy() for part in (codes.offsets, codes.latents, codes.values))
    return {"offsets": offsets, "latents": latents.astype(np.uint16), "values": values}


def _concept(latent: int, rows: np.ndarray, patches: Mapping[int, Concepts], gallery: Gallery) -> Concept:
    grids = {row: heat_grid(patches[row], latent) for row in rows.tolist() if row in patches}
    peak = max((grid.max() for grid in grids.values()), default=0)
    # Between one scale for all and one each: a weaker image is fainter, and its patches still show.
    heats = {row: grid / (np.sqrt(peak * grid.max()) or 1) for row, grid in grids.items()}
    return Concept(latent, [gallery.card(row, heat=heats.get(row)) for row in rows.tolist()])


def heat_grid(patches: Concepts, latent: int) -> np.ndarray:
    """A latent's activation on each patch, laid out as the image is."""
    active, grid = patches.latents == latent, np.zeros(len(patches), np.float32)
    grid[np.repeat(np.arange(len(patches)), np.diff(patches.offsets))[active]] = patches.values[active]
    return grid.reshape(math.isqrt(len(patches)), -1)

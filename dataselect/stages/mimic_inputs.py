"""Which task a pool poses, which of its samples take part, and where their vectors come from."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dataselect.arrays import Allocate
from dataselect.errors import DataselectError
from dataselect.manifests.columns import to_numpy
from dataselect.mimic.settings import IMAGE_MODEL, TEXT_MODEL, MimicSettings
from dataselect.model_names import ModelSpec
from dataselect.stages import finding
from dataselect.stages.catalog import Selection
from dataselect.stages.features import Features, image_features
from dataselect.stages.mimic_vectors import column_features, text_features
from dataselect.stages.run import Run
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest

MAX_CLASSES = 22_000  # the confusion matrix is dense
TARGETS = {"classify": "label", "clip": "caption"}


def having(selection: Selection, *columns: str) -> Selection:
    """The samples with a value in each of the columns, where that of `has_image` must be true."""
    if selection.catalog.path is None:  # a dry run over shards never seen
        return selection
    table, wanted = selection.table(columns), np.ones(len(selection), bool)
    for name in columns:
        found = name in table.column_names
        wanted &= found and to_numpy(table[name] if name == "has_image" else table[name].is_valid())
    return selection.only(wanted)


def is_text_pool(run: Run) -> bool:
    return not any(entry.images for entry in run.catalog.entries)


def resolve(run: Run, settings: MimicSettings) -> MimicSettings:
    """With the task and the model that the pool calls for."""
    texts = is_text_pool(run) and not settings.embeddings
    labelled = run.catalog.path is None or run.catalog.digest("label") is not None
    task = settings.task or ("classify" if labelled or texts or settings.embeddings else "clip")
    if task == "clip" and texts:
        raise DataselectError("--task clip needs images, and this pool has none; use --task classify.")
    model = None if settings.embeddings else settings.model or (TEXT_MODEL if texts else IMAGE_MODEL)
    return replace(settings, task=task, model=model and ModelSpec.parse(model).name)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The samples that have what the task needs. Describing them imports no torch."""

    run: Run
    settings: MimicSettings  # resolved
    selection: Selection
    features: Features  # what the model is given: images, texts or stored vectors
    captions: Features | None

    @classmethod
    def describe(cls, run: Run, settings: MimicSettings, candidates: Selection, texts: bool) -> "Inputs":
        source = () if settings.embeddings else ("caption",) if texts else ("has_image",)
        needed = (*source, TARGETS[settings.task or ""])
        selection, model = having(candidates, *needed), ModelSpec.parse(settings.model or IMAGE_MODEL)
        if not len(selection):
            raise DataselectError(_nothing_to_learn(run, needed))
        if settings.embeddings:
            features = column_features(run, settings.embeddings, selection)
        else:
            features = (
                text_features(run, model, selection, clip=False)
                if texts
                else image_features(run, model, selection)
            )
        captions = text_features(run, model, selection, clip=True) if settings.task == "clip" else None
        return cls(run, settings, selection, features, captions)

    @property
    def model(self) -> ModelSpec:
        return ModelSpec.parse(self.settings.model or IMAGE_MODEL)

    @property
    def of_texts(self) -> bool:
        return not self.settings.embeddings and is_text_pool(self.run)

    @property
    def steps(self) -> list[Step]:
        """Captions first: a model with no text tower then fails before the images' long pass."""
        return [features.step for features in (self.captions, self.features) if features]

    @cached_property
    def digest(self) -> str:
        """Of the samples, their vectors and their targets."""
        stores = [features.store for features in (self.features, self.captions) if features]
        shards = [
            store.result(entry).fingerprint for store in stores for entry, _ in self.selection.by_shard()
        ]
        return digest([self.selection.digest, shards])

    @property
    def labels_digest(self) -> str | None:
        return (
            None
            if self.captions
            else digest([self.run.catalog.digest(name) for name in ("label", "label_name")])
        )

    @cached_property
    def samples(self) -> Selection:
        """Those that could be decoded. Ask only after the steps are made, as for all that follows."""
        return self.selection.only(self.features.store.usable)

    def vectors(self, allocate: Allocate) -> np.ndarray:
        try:
            return self.features.store.embeddings(allocate)
        except ValueError:
            if not self.settings.embeddings:
                raise
            raise DataselectError(
                f"The vectors in {self.settings.embeddings} differ in length; make them one length."
            ) from None

    def caption_vectors(self, allocate: Allocate) -> np.ndarray:
        assert self.captions is not None
        return replace(self.captions.store, selection=self.samples).embeddings(allocate)

    def trusted(self) -> "Inputs":
        """The same for the SOURCE of `--reference`, read by the pool's own field names where it has them."""
        try:
            side = self.run.beside(self.settings.reference)
        except DataselectError as error:
            kinds = "fitted, zero-shot, a .safetensors file or a SOURCE"
            raise DataselectError(f"--reference is {kinds}. {error}") from None
        assert self.run.memory is not None
        own = finding.resolve_annotations(self.run.memory, self.run.options)
        fields = {
            name: field for name in TARGETS.values() if (field := getattr(own, name)) in side.catalog.columns
        }
        if fields:
            side = self.run.beside(self.settings.reference, **fields)
        return Inputs.describe(side, self.settings, side.catalog.everything(), self.of_texts)

    def steps_as_trusted(self) -> list[Step]:
        """Under names of their own, or a plan would take them for the pool's."""
        inputs = {"samples": self.digest}
        return [
            replace(step, result=Result(f"trusted-{step.stage}", 1, inputs=inputs)) for step in self.steps
        ]


def _nothing_to_learn(run: Run, needed: tuple[str, ...]) -> str:
    things = " and ".join("an image" if name == "has_image" else f"a {name}" for name in needed)
    return (
        f"No candidate in {run.pool.root} has {things}; name the field with --label or --caption, "
        "join it with --metadata, or give vectors with --embeddings."
    )


@dataclass(frozen=True)
class Classes:
    ids: np.ndarray  # int32 per sample: a place in `labels`
    labels: list[str]  # in sorted order
    names: list[str] | None

    @classmethod
    def of(cls, samples: Selection) -> "Classes":
        import pyarrow.compute as pc

        table = samples.table(["label", "label_name"])
        labels = table["label"].unique().sort()
        if len(labels) > MAX_CLASSES:
            raise DataselectError(
                f"The labels have {len(labels):,} classes and the limit is {MAX_CLASSES:,}; check --label."
            )
        named = (
            table["label_name"].take(pc.index_in(labels, table["label"])) if table.num_columns > 1 else None
        )
        ids = to_numpy(pc.index_in(table["label"], labels))
        return cls(
            ids, [str(label) for label in labels.to_pylist()], None if named is None else named.to_pylist()
        )

    def places_of(self, labels: list[str], names: list[str] | None) -> np.ndarray:
        """Where another pool's classes are among these, or −1: by name where both have names."""
        for ours, theirs in ((self.names, names), (self.labels, labels)):
            places = {name: place for place, name in enumerate(ours or ())}
            found = np.array([places.get(name, -1) for name in theirs or ()], np.int64)
            if len(places) == len(self.labels) and (found >= 0).any():
                return found
        raise DataselectError(
            f"The reference has none of the pool's classes (it has {(names or labels)[0]!r}, the pool "
            f"{(self.names or self.labels)[0]!r}); label both in the same way."
        )

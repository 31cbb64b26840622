"""`mimic-train`: train with batches reweighted by the mimic score, and keep every sample's scores."""

import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Unpack

from dataselect.errors import DataselectError, counted
from dataselect.mimic.settings import BUILT_IN_REFERENCES, MimicSettings
from dataselect.pool.sources import redact
from dataselect.progress import Silent
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope
from dataselect.stages.mimic_inputs import Inputs, is_text_pool, resolve
from dataselect.stages.options import GivenManifest, Options, Outcome, PathLike, Source, given
from dataselect.stages.run import Run, command, open_run
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest

STAGE = "mimic-train"
VERSION = 1
MODEL = "model.safetensors"
SCORES = "scores.parquet"


@command
def mimic_train(
    source: Source = (),
    *,
    task: str | None = None,
    reference: PathLike | None = None,
    model: PathLike | None = None,
    train: str | None = None,
    layer: str | None = None,
    temperature: float | None = None,
    epochs: int | None = None,
    weighting: str | None = None,
    embeddings: str | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    within: GivenManifest | None = None,
    exclude: GivenManifest | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Train a model on the pool, making whatever that lacks. The result's folder holds it and the scores."""
    typed = given(
        task=task, train=train, layer=layer, temperature=temperature, epochs=epochs, weighting=weighting
    )
    typed |= given(
        embeddings=embeddings, batch_size=batch_size, learning_rate=learning_rate, seed=options.get("seed")
    )
    typed |= given(reference=reference and _anchored(os.fspath(reference)), model=model and os.fspath(model))
    settings, scope = MimicSettings(**typed), Scope.load(within, exclude)
    if not is_first_rank():
        options["progress"] = Silent()
    with open_run(STAGE, source, options, scope.manifests) as run:
        training = Training.describe(run, settings, scope.candidates(run, images=False))
        step = training.step(together=int(os.environ.get("WORLD_SIZE", 1)) > 1)
        run.make(step)
        return _report(training, step)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _anchored(reference: str) -> str:
    """A path is remembered for later commands, which may start in another folder."""
    if reference in BUILT_IN_REFERENCES or "://" in reference:
        return reference
    return os.path.abspath(os.path.expanduser(reference))


def _report(training: "Training", step: Step) -> Outcome:
    run, folder = training.run, training.run.folder(step)
    summary = run.work.summary(step.result)
    run.report_rejects(len(training.inputs.selection) - summary["samples"])
    if left_out := len(training.candidates) - len(training.inputs.selection):
        run.progress.say(f"Left out, with nothing to learn from: {counted(left_out, 'sample')}.")
    run.progress.say(
        f"Trained on {counted(summary['samples'], 'sample')}: mean mimic score {summary['mean_score']:.3g}, "
        f"and about {summary['estimated_noise']:.1%} look wrong. `dataselect filter --mimic` drops them."
    )
    return run.outcome(folder, **summary, model=str(folder / MODEL), scores=str(folder / SCORES))


@dataclass(frozen=True, eq=False)
class Training:
    """What stage 1 would make. Describing it imports no torch."""

    run: Run
    chosen: MimicSettings  # as typed or remembered, before the pool fills the gaps
    candidates: Selection
    inputs: Inputs
    trusted: Inputs | None

    @classmethod
    def describe(cls, run: Run, chosen: MimicSettings, candidates: Selection) -> "Training":
        inputs = Inputs.describe(run, resolve(run, chosen), candidates, is_text_pool(run))
        return cls(run, chosen, candidates, inputs, inputs.trusted() if chosen.has_trusted_source else None)

    @classmethod
    def remembered(cls, run: Run, candidates: Selection) -> "Training":
        """With the settings of the pool's last `mimic-train`."""
        return cls.describe(run, MimicSettings(**{"seed": run.seed, **run.remembered(STAGE)}), candidates)

    @property
    def settings(self) -> MimicSettings:
        return self.inputs.settings

    @cached_property
    def reference(self) -> Result:
        """The reference is kept apart, so that a new temperature or a resumed run does not fit it again."""
        settings = {
            name: self._described[name] for name in ("task", "reference", "model", "embeddings", "seed")
        }
        inputs = {
            "candidates": self.inputs.digest,
            "labels": self.inputs.labels_digest,
            "reference": self._outside,
        }
        return Result("mimic-reference", VERSION, settings, inputs)

    @cached_property
    def result(self) -> Result:
        return Result(STAGE, VERSION, self._described, self.reference.inputs)

    @cached_property
    def _described(self) -> dict[str, Any]:
        """Files count by their contents or stamps, never by where they lie."""
        settings = self.settings
        reference = (
            "checkpoint" if settings.has_checkpoint else "trusted" if self.trusted else settings.reference
        )
        return {
            **asdict(settings),
            "reference": reference,
            "model": settings.model and self.inputs.model.identity["backbone"],
        }

    @property
    def _outside(self) -> str | None:
        if self.trusted:
            return digest([self.trusted.digest, self.trusted.labels_digest])
        if not self.settings.has_checkpoint:
            return None
        if not os.path.isfile(path := self.settings.reference):
            raise DataselectError(f"The checkpoint {redact(path)} is not a local file; check --reference.")
        return digest([os.path.getsize(path), os.stat(path).st_mtime_ns])

    def step(self, together: bool = False) -> Step:
        """With `together`, every process that `torchrun` started must make it."""

        def make() -> None:
            from dataselect.stages.mimic_training import build_alone, build_together

            (build_together if together else build_alone)(self)

        needs = [*self.inputs.steps, *(self.trusted.steps_as_trusted() if self.trusted else ())]
        kept = replace(
            self.chosen,
            reference=redact(self.chosen.reference),
            model=self.chosen.model and self.settings.model,
        )
        disk = (30 + 8 * self.settings.epochs) * len(self.inputs.selection)
        return Step(
            self.result,
            make,
            lambda: self.run.work.has(self.result),
            needs,
            asdict(kept),
            lambda: disk,
            copies=1,
        )

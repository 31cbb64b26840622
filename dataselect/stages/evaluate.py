"""`evaluate`: train on subsets, on random ones like them and on the whole pool, and score them all."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from dataselect.errors import DataselectError, UsageError, counted
from dataselect.evaluation.classes import Class
from dataselect.evaluation.settings import EvaluateSettings
from dataselect.evaluation.table import group_table, scores_table
from dataselect.manifests.model import Manifest
from dataselect.model_names import ModelSpec
from dataselect.stages import finding
from dataselect.stages.beside import check_source, results_of
from dataselect.stages.choosing import find_rows, load
from dataselect.stages.evaluate_choices import choose_model, choose_task, manifest_names, outside, trainable
from dataselect.stages.evaluate_data import Split
from dataselect.stages.evaluate_results import EVALUATION, pool_state, record_name
from dataselect.stages.evaluate_test_set import TARGETS, TestRequest, classes_of, find_test_set
from dataselect.stages.options import GivenManifest, Options, Outcome, PathLike, Source, paths
from dataselect.stages.run import Run, command, open_run
from dataselect.work.files import read_json, write_json
from dataselect.work.memory import UNFINISHED
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

VERSION = 2
WEIGHT_BYTES = {"head": 1 << 20, "all": 100 << 20}  # per model, for the estimate of the disk


@command
def evaluate(
    manifests: GivenManifest | Sequence[GivenManifest],
    *,
    test: Source,
    group: str | None = None,
    model: PathLike | None = None,
    image_size: int | None = None,
    train: str = "head",
    task: str | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    whole_pool: bool = True,
    test_field: str | None = None,
    test_metadata: Source | None = None,
    source: Source = (),
    **options: Unpack[Options],
) -> Outcome:
    """Score what each manifest trains, beside random subsets of its size and class shares, and the pool."""
    settings = EvaluateSettings(task, train, seeds, epochs, learning_rate, whole_pool)
    check_source(test, "--test")
    columns = tuple(name.strip() for name in (group or "").split(",") if name.strip())
    request = TestRequest(test, test_field, tuple(paths(test_metadata)), columns)
    named = _load_manifests(manifests)
    with open_run("evaluate", source, options, list(named.values())) as run:
        settings = replace(settings, task=(task := choose_task(run, task)))
        judge = choose_model(run, list(named.values()), task, model, image_size)
        comparison = Comparison.describe(run, named, request, judge, settings)
        run.make(step := comparison.step())
        summary = read_json(run.folder(step) / EVALUATION)
        comparison.remember(summary)
        run.report_rejects(summary["unusable"])
        for line in _in_words(summary):
            run.progress.say(line)
        return run.outcome(run.folder(step) / EVALUATION, evaluation=summary)


def _load_manifests(given: GivenManifest | Sequence[GivenManifest]) -> dict[str, Manifest]:
    many = [given] if isinstance(given, str | os.PathLike | Manifest) else list(given)
    if not many:
        raise UsageError("There is nothing to evaluate; give a MANIFEST.")
    if sum(isinstance(each, str) and each == "-" for each in many) > 1:
        raise UsageError("Only one MANIFEST can be read from stdin; give the others as files.")
    loaded = zip(manifest_names(many), map(load, many), strict=True)
    return {name: manifest for name, manifest in loaded if manifest is not None}


@dataclass(frozen=True, eq=False)
class Comparison:
    """An evaluation before any of its work."""

    pool: Split
    test: Split
    subsets: Mapping[str, np.ndarray]  # catalog rows, by the manifest's name
    classes: Sequence[Class]
    group: Sequence[str]
    settings: EvaluateSettings

    @classmethod
    def describe(
        cls,
        run: Run,
        manifests: Mapping[str, Manifest],
        request: TestRequest,
        model: ModelSpec,
        settings: EvaluateSettings,
    ) -> "Comparison":
        task = settings.task
        assert run.memory and task
        subsets = {name: find_rows(run, manifest, name) for name, manifest in manifests.items()}
        samples, labelled = trainable(run, task), task == "classify"
        classes, labels = (
            classes_of(samples) if labelled and run.catalog.path else ([], np.zeros(len(samples)))
        )
        annotations = finding.resolve_annotations(run.memory, run.options)
        test = find_test_set(run, annotations, request, task, classes)
        for note in test.notes:
            run.progress.say(note)
        apart = outside(samples, test.run)
        pool = Split(run, model, samples.only(apart), labels[apart] if labelled else None)
        for name, rows in subsets.items():
            if not np.isin(rows, pool.selection.rows).any():
                role = TARGETS[task]
                raise DataselectError(
                    f"{name} has no image with a {role} outside the test set; give another."
                )
        tested = Split(test.run, model, test.samples, test.labels if labelled else None)
        return cls(pool, tested, subsets, classes, request.group, settings)

    @cached_property
    def result(self) -> Result:
        run = self.pool.run
        settings = {
            **asdict(self.settings),
            **self.pool.model.identity,
            "group": ",".join(self.group) or None,
        }
        inputs = {
            "subsets": digest([(name, digest(np.sort(rows))) for name, rows in self.subsets.items()]),
            "pool": digest([self.pool.digest, self.classes, run.catalog.digest("label")]),
            "test set": digest([self.test.digest, digest(self.test.selection.rows)]),
            "groups": self._groups_digest(),
        }
        return Result("evaluate", VERSION, {**settings, "seed": run.seed}, inputs)

    def _groups_digest(self) -> str | None:
        catalogs = [result for each in (self.pool, self.test) for result in each.run.catalog.results[:1]]
        return digest([result.fingerprint for result in catalogs]) if self.group else None

    def step(self) -> Step:
        models = (2 * len(self.subsets) + 1) * self.settings.runs * WEIGHT_BYTES[self.settings.train]
        disk = lambda: models + sum(each.step.disk() for each in self.test.features)  # noqa: E731
        return self.pool.run.step(
            self.result, self._make, [each.step for each in self.pool.features], disk=disk, copies=1
        )

    def _make(self, scratch: Scratch) -> dict[str, Any]:
        from dataselect.stages.evaluate_scoring import Scoring

        def spare(models: list[str]) -> None:
            assert self.pool.run.memory
            self.pool.run.memory.write(
                f"evaluate.models{UNFINISHED}", {"results": [*models, *self._inputs()]}
            )

        test, pool = self.test.load(scratch.allocate), self.pool.load(scratch.allocate)
        summary = {
            "task": self.settings.task,
            "model": os.path.basename(self.pool.model.name),
            "train": self.settings.train,
            "seeds": self.settings.runs,
            **Scoring(pool, test, self.settings, self.group).run(self.subsets, scratch, spare),
            "classes": [str(each) for each in self.classes],
        }
        write_json(scratch.folder / EVALUATION, summary)
        return {"gains": {each["name"]: each["gain"] for each in summary["manifests"]}}

    def _inputs(self) -> list[str]:
        return results_of(*self.pool.features, *self.test.features)

    def remember(self, summary: Mapping[str, Any]) -> None:
        """Per subset, so that `report` finds its evaluation and `clean` spares it."""
        run, test = self.pool.run, self.test.run
        assert run.memory
        shared = {
            "pool": pool_state(run),
            "model": asdict(self.pool.model),
            "test": test.catalog.everything().digest,
            "test_sources": test.pool.sources,
        }
        for place, (rows, found) in enumerate(zip(self.subsets.values(), summary["manifests"], strict=True)):
            arms = filter(None, (found["subset"], found["random"], summary["pool"]))
            results = [self.result.name, *(model for arm in arms for model in arm["models"]), *self._inputs()]
            run.memory.write(record_name(run, rows), {**shared, "place": place, "results": results})
        run.memory.forget(f"evaluate.models{UNFINISHED}")


def _in_words(summary: Mapping[str, Any]) -> Iterator[str]:
    if unusable := summary["unusable_in_test"]:
        yield f"Not scored: {counted(unusable, 'test image')} that cannot be decoded."
    for table in (scores_table(summary), *(group_table(summary, each) for each in summary["manifests"])):
        yield from ("", *table.lines()) if table else ()
    yield ""

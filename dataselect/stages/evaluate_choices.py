"""What `evaluate` works out for itself: the task, the model that judges, and the samples to train on."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataselect.errors import DataselectError, counted
from dataselect.evaluation.settings import JUDGES
from dataselect.manifests.model import Manifest
from dataselect.mimic.settings import IMAGE_MODEL
from dataselect.model_names import ModelSpec
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope
from dataselect.stages.evaluate_test_set import TARGETS
from dataselect.stages.mimic_inputs import having
from dataselect.stages.options import GivenManifest, PathLike
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import Run


def choose_task(run: Run, typed: str | None) -> str:
    """Labels come before captions."""
    known = [task for task, role in TARGETS.items() if run.catalog.path is None or run.catalog.digest(role)]
    if typed and typed not in known:
        role = TARGETS[typed]
        raise DataselectError(
            f"--task {typed} needs {role}s, and the pool has none; name them with --{role}."
        )
    if not known:
        raise DataselectError(
            "The pool has no labels or captions to train on; name them with --label or --caption."
        )
    return typed or known[0]


def choose_model(
    run: Run, manifests: Sequence[Manifest], task: str, typed: PathLike | None, image_size: int | None
) -> ModelSpec:
    """A subset suits the model that selected it, so by default another one judges."""
    selectors = {_family(name) for manifest in manifests for name in _selectors(run, manifest.recipe)}
    others = (name for name in JUDGES[task] if name not in selectors)
    model = ModelSpec.parse(typed or next(others, JUDGES[task][0]), image_size)
    if _family(model.name) in selectors:
        run.progress.say(f"{model.name} had a part in the selection, so it may flatter the subset.")
    return model


def _family(name: str) -> str:
    """timm's `resnet18.a1_in1k` is `resnet18`."""
    return name if os.path.isabs(name) else ModelSpec.parse(name).name.partition(".")[0]


def _selectors(run: Run, recipe: Mapping[str, Any]) -> Iterator[str]:
    """A manifest without a recipe, such as a CSV file, may come from whatever ran on the pool."""
    if not recipe and run.remembered("extract"):
        yield Recipe.remembered(run).extract.backbone
    if "extract" in recipe and recipe.get("rank", {}).get("method") != "random":
        yield recipe["extract"]["backbone"]
    rules, trained = recipe.get("filter", {}), run.remembered("mimic-train")
    scored = re.search("mimic_score|keep_probability|clip_score", rules.get("where", ""), re.IGNORECASE)
    if rules.get("mimic") or scored or (trained and not recipe):
        yield trained.get("model") or IMAGE_MODEL
    if recipe.get("within"):
        yield from _selectors(run, recipe["within"])


def trainable(run: Run, task: str) -> Selection:
    images, role = Scope().candidates(run), TARGETS[task]
    if not len(samples := having(images, role)):
        raise DataselectError(f"No image of the pool has a {role}; name their field with --{role}.")
    if lacking := len(images) - len(samples):
        run.progress.say(f"Not trained on: {counted(lacking, 'image')} without a {role}.")
    return samples


def outside(samples: Selection, test: Run) -> np.ndarray:
    """A mask of the samples that are not in a shard of the test set, which SOURCE may have matched too."""
    tested, apart = {entry.digest for entry in test.catalog.entries}, np.ones(len(samples.catalog), bool)
    for entry in samples.catalog.entries if samples.catalog.path and test.catalog.path else ():
        apart[entry.start : entry.start + entry.samples] = entry.digest not in tested
    if not (mask := apart[samples.rows]).any():
        raise DataselectError("The test set is the pool itself; give --test images that are not in the pool.")
    if leaked := int((~mask).sum()):
        test.progress.say(f"Not trained on: {counted(leaked, 'sample')} in shards of the test set.")
    return mask


def manifest_names(given: Sequence[GivenManifest]) -> list[str]:
    """File names, or paths where those repeat."""
    paths = [None if isinstance(each, Manifest) or each == "-" else os.fspath(each) for each in given]
    short = [path and os.path.basename(path.partition("?")[0]) for path in paths]
    local = [None if not path or "://" in path else path for path in paths]
    names = [name if short.count(name) == 1 else path for name, path in zip(short, local, strict=True)]
    return [
        name if name and names.count(name) == 1 else "subset" if len(names) == 1 else f"subset {place}"
        for place, name in enumerate(names, 1)
    ]

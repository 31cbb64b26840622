"""`train-sae`: a sparse autoencoder over the extracted tokens, or one that was saved earlier."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.places import explained, fetched, local_path, publishing
from dataselect.model_names import ModelSpec
from dataselect.pool.urls import redact
from dataselect.sae.settings import SaeSettings, plan_training
from dataselect.stages.extract import TokenSample, extract_step
from dataselect.stages.options import Options, Outcome, PathLike, Source, given
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import Run, command, open_run
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

if TYPE_CHECKING:
    from dataselect.sae.model import Sae

WEIGHTS = "sae.safetensors"


@command
def train_sae(
    source: Source = (),
    *,
    kind: str | None = None,
    latents: int | None = None,
    k: int | None = None,
    steps: int | None = None,
    output: PathLike | None = None,
    saved: PathLike | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Train the pool's SAE, or take the one in the file `saved` (`--from`). `output` gets a copy."""
    typed = given(kind=kind, latents=latents, k=k, steps=steps)
    settings = SaeSettings(**typed, **given(seed=options.get("seed")))
    if saved is not None and typed:
        raise UsageError(
            f"--from takes a finished SAE, so --{next(iter(typed))} has no effect; drop one of them."
        )
    if output is not None and not os.fspath(output).endswith(".safetensors"):
        raise UsageError(f"-o {redact(os.fspath(output))} names no SAE file; end it in .safetensors.")
    file = None if saved is None else _read_saved(os.fspath(saved))
    with open_run("train-sae", source, options) as run:
        if file:
            step = _saved_step(run, digest(file[0]), file[1], file[0])
        else:
            step = sae_step(run, replace(Recipe.remembered(run), sae=settings, saved_sae=None))
        run.make(step)
        path = run.folder(step) / WEIGHTS
        return run.outcome(
            path if output is None else _copy(path, os.fspath(output)), sae=run.work.summary(step.result)
        )


def sae_step(run: Run, recipe: Recipe) -> Step:
    if recipe.saved_sae:
        return _saved_step(run, recipe.saved_sae, recipe.extract.model)
    step = _training_step(run, recipe, extract_step(run, recipe.extract))
    if not (step.done() or step.needs[0].done()):  # the remembered sample's tokens were cleaned away
        return _training_step(run, recipe, extract_step(run, recipe.extract, fresh=True))
    return step


def load_sae(run: Run, step: Step) -> "Sae":
    from dataselect.sae.model import Sae

    return Sae.from_bytes((run.folder(step) / WEIGHTS).read_bytes())[0]


def _training_step(run: Run, recipe: Recipe, extracted: Step) -> Step:
    sample, model = TokenSample(run, recipe.extract, extracted.result), recipe.extract.model

    def train(scratch: Scratch) -> dict[str, Any]:
        from dataselect.sae.training import train_sae

        tokens = sample.tokens(scratch.allocate)
        sae, metrics = train_sae(tokens, recipe.sae, run.devices()[0], run.workers, scratch, run.progress)
        with scratch.file(WEIGHTS) as path:
            path.write_bytes(
                sae.to_bytes({"backbone": model.name, "image_size": str(model.image_size or "")})
            )
        run.progress.say(metrics_in_words(metrics))
        return metrics

    def disk() -> int:
        width = model.likely_shape()[1]
        return 8 * width * plan_training(recipe.sae, sample.disk() // (2 * width)).latents

    result = Result("train-sae", 1, asdict(recipe.sae), {"sample": extracted.result.fingerprint})
    return run.step(
        result, train, [extracted], settings=asdict(recipe.sae), disk=disk, copies=1, lasting=True
    )


def metrics_in_words(metrics: dict[str, Any]) -> str:
    return (
        "SAE on held-out images: L0 {l0:.1f}, dead {dead_share:.1%}, normalised MSE {normalised_mse:.3f}, "
        "cosine {cosine:.3f}, CKNNA {cknna:.3f}."
    ).format(**metrics)


def _saved_step(run: Run, content: str, model: ModelSpec, data: bytes | None = None) -> Step:
    def store(scratch: Scratch) -> dict[str, Any]:
        if data is None:
            raise DataselectError(
                "The saved SAE is gone from the work directory; give it again with train-sae --from."
            )
        with scratch.file(WEIGHTS) as path:
            path.write_bytes(data)
        return {}

    extracted = run.remembered("extract")
    settings = {
        "saved": content,
        "backbone": model.name,
        "image_size": model.image_size,
        "extracted": extracted,
    }
    result = Result("train-sae", 1, inputs={"saved SAE": content})
    return run.step(result, store, settings=settings, disk=lambda: len(data or b""), lasting=True)


def _read_saved(path: str) -> tuple[bytes, ModelSpec]:
    from dataselect.sae.model import Sae

    with explained("read", path), fetched(path) as local:
        data = local.read_bytes()
    try:
        about = Sae.from_bytes(data)[1]
    except DataselectError as error:
        raise DataselectError(f"--from {redact(path)}: {error}") from None
    return data, ModelSpec(about["backbone"], int(about["image_size"] or 0) or None)


def _copy(weights: Path, output: str) -> str:
    with explained("write", output), publishing(output) as temporary:
        temporary.write_bytes(weights.read_bytes())
    return str(local_path(output) or redact(output))

"""`dataselect mimic-train`."""

import sys
from typing import Annotated, Any

import dataselect
from dataselect.mimic.settings import IMAGE_MODEL, TASKS, TRAIN_MODES, WEIGHTINGS, MimicSettings
from dataselect_cli.shared import WITH_PART, Exclude, Source, Within, command, one_of, option


def _tuning(help: str, **details: Any) -> Any:
    return option(help=help, panel="Training", **details)


@command(WITH_PART)
def mimic_train(
    source: Source = None,
    task: Annotated[
        str | None, option(help="classify or clip. Default: by labels or captions.", **one_of(TASKS))
    ] = None,
    reference: Annotated[
        str | None,
        option(metavar="WHAT", help="fitted (default), zero-shot, a trusted SOURCE, or a .safetensors file."),
    ] = None,
    model: Annotated[
        str | None,
        option(
            metavar="NAME", help=f"timm, open_clip or Hugging Face. Default: {IMAGE_MODEL}; MiniLM for text."
        ),
    ] = None,
    train: Annotated[
        str | None, option(help="head (default), all or scratch.", **one_of(TRAIN_MODES))
    ] = None,
    embeddings: Annotated[
        str | None, option(metavar="COLUMN", help="Use these vectors, and no model.")
    ] = None,
    within: Within = None,
    exclude: Exclude = None,
    layer: Annotated[str | None, _tuning("The layer that is scored. Default: head.", metavar="NAME")] = None,
    temperature: Annotated[float | None, _tuning("Lower makes weights more unequal.", metavar="X")] = None,
    epochs: Annotated[int | None, _tuning(f"Default: {MimicSettings.epochs}.", metavar="N")] = None,
    weighting: Annotated[
        str | None, _tuning("mimic (default), or uniform as a control.", **one_of(WEIGHTINGS))
    ] = None,
    batch_size: Annotated[
        int | None, _tuning("Over all processes. Default: by the pool's size.", metavar="N")
    ] = None,
    learning_rate: Annotated[float | None, _tuning("AdamW's peak. Default: by --train.", metavar="X")] = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Train with Grad-Mimic's weights, and score how well each label or caption fits its sample."""
    from dataselect.stages.mimic_train import is_first_rank

    outcome = dataselect.mimic_train(
        source or (),
        task=task,
        reference=reference,
        model=model,
        train=train,
        embeddings=embeddings,
        within=within,
        exclude=exclude,
        layer=layer,
        temperature=temperature,
        epochs=epochs,
        weighting=weighting,
        batch_size=batch_size,
        learning_rate=learning_rate,
        **options,
    )
    if not is_first_rank():  # under torchrun, stdout still carries one line
        sys.exit(0)
    return outcome

"""`dataselect evaluate`."""

from typing import Annotated, Any

import typer

import dataselect
from dataselect.evaluation.settings import EPOCHS, SEEDS, TASKS, TRAIN_MODES
from dataselect_cli.shared import command, one_of, option

_TRAINING, _TEST = "Training", "Test set"

Manifests = Annotated[
    list[str],
    typer.Argument(
        metavar="MANIFEST...", help="Subsets of one pool; - reads a path from stdin.", show_default=False
    ),
]
Test = Annotated[list[str], option(metavar="SOURCE", help="The test images; repeat, or quote a glob.")]
Group = Annotated[str | None, option(metavar="COLUMN", help="Also score each group: place, or label,place.")]
Model = Annotated[
    str | None, option(metavar="NAME", help="Default: resnet18, or another that did not select.")
]
Train = Annotated[str, option(**one_of(TRAIN_MODES), help="head: a linear probe (default). all: fine-tune.")]
Task = Annotated[
    str | None, option(**one_of(TASKS), help="classify or retrieve. Default: by the pool.", panel=_TRAINING)
]
Seeds = Annotated[
    int | None,
    option(metavar="N", help=f"Default: {SEEDS['head']}; {SEEDS['all']} to fine-tune.", panel=_TRAINING),
]
Epochs = Annotated[
    int | None, option(metavar="N", help=f"Of a fine-tune. Default: {EPOCHS}.", panel=_TRAINING)
]
Rate = Annotated[
    float | None, option(metavar="RATE", help="Of a fine-tune. Default: by the model.", panel=_TRAINING)
]
ImageSize = Annotated[int | None, option(metavar="PIXELS", help="Default: the model's own.", panel=_TRAINING)]
WholePool = Annotated[bool, option(" /--no-whole-pool", help="Train on the subsets only.", panel=_TRAINING)]
TestField = Annotated[str | None, option(metavar="FIELD", help="Holds its labels or captions.", panel=_TEST)]
TestMetadata = Annotated[
    list[str] | None, option(metavar="FILE", help="CSV or Parquet to join to it.", panel=_TEST)
]
PoolSource = Annotated[
    list[str] | None,
    option("--source", metavar="SOURCE", help="Default: the manifest's pool, or the last one.", panel="Pool"),
]


@command()
def evaluate(
    manifests: Manifests,
    test: Test,
    group: Group = None,
    model: Model = None,
    train: Train = "head",
    task: Task = None,
    seeds: Seeds = None,
    epochs: Epochs = None,
    learning_rate: Rate = None,
    image_size: ImageSize = None,
    whole_pool: WholePool = True,
    test_field: TestField = None,
    test_metadata: TestMetadata = None,
    source: PoolSource = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Train on a subset, on random ones like it and on the whole pool, and compare them."""
    return dataselect.evaluate(
        manifests,
        test=test,
        group=group,
        model=model,
        train=train,
        task=task,
        seeds=seeds,
        epochs=epochs,
        learning_rate=learning_rate,
        image_size=image_size,
        whole_pool=whole_pool,
        test_field=test_field,
        test_metadata=test_metadata,
        source=source or (),
        **options,
    )

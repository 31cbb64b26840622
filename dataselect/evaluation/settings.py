"""What `evaluate` can be told. Importing this loads no numerical library."""

import math
from dataclasses import dataclass

from dataselect.errors import UsageError

TASKS = ("classify", "retrieve")
TRAIN_MODES = ("head", "all")
SEEDS = {"head": 5, "all": 3}
MAX_SEEDS = 100
EPOCHS = 10
JUDGES = {  # the first that had no part in the selection is the default
    "classify": ("resnet18", "clip-b32", "dinov2-small", "resnet50"),
    "retrieve": ("clip-b32", "resnet18", "dinov2-small", "resnet50"),
}
CAPTION_MODEL = "clip-b32"  # reads the captions for a model that has no text tower


@dataclass(frozen=True)
class EvaluateSettings:
    """A None is chosen from the pool, or by how the model is trained."""

    task: str | None = None
    train: str = "head"
    seeds: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    whole_pool: bool = True

    def __post_init__(self) -> None:
        for option, value, choices in (("--task", self.task, TASKS), ("--train", self.train, TRAIN_MODES)):
            if value is not None and value not in choices:
                raise UsageError(f"{option} {value} is unknown; use {' or '.join(choices)}.")
        if self.seeds is not None and not 1 <= self.seeds <= MAX_SEEDS:
            raise UsageError(f"--seeds must be between 1 and {MAX_SEEDS}, not {self.seeds}.")
        for option, number in (("--epochs", self.epochs), ("--learning-rate", self.learning_rate)):
            if number is not None and self.train != "all":
                raise UsageError(f"{option} is for fine-tuning: add --train all.")
            if number is not None and not 0 < number < math.inf:
                raise UsageError(f"{option} must be above 0, not {number}.")

    @property
    def runs(self) -> int:
        return self.seeds or SEEDS[self.train]

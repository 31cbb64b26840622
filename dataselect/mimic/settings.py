"""What `mimic-train` and the votes can be told. Importing this loads no numerical library."""

import math
from dataclasses import dataclass

from dataselect.errors import UsageError

TASKS = ("classify", "clip")
TRAIN_MODES = ("head", "all", "scratch")
WEIGHTINGS = ("mimic", "uniform")
BUILT_IN_REFERENCES = ("fitted", "zero-shot")
VOTERS = ("reference", "threshold", "kmeans", "gmm", "topk")
VOTES_HELP = f"Who votes under --mimic: any of {', '.join(VOTERS)}, joined by commas. [default: all]"
HEAD = "head"
IMAGE_MODEL = "clip-b32"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class MimicSettings:
    """A None is chosen from the pool."""

    task: str | None = None
    reference: str = "fitted"  # or zero-shot, a trusted SOURCE, or a .safetensors checkpoint
    model: str | None = None
    train: str = "head"
    layer: str | None = None
    temperature: float | None = None  # by the task and the layer
    epochs: int = 5
    weighting: str = "mimic"
    embeddings: str | None = None  # a column of vectors, in place of a model
    batch_size: int | None = None  # over all ranks
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_choice("--task", self.task or TASKS[0], TASKS)
        _check_choice("--train", self.train, TRAIN_MODES)
        _check_choice("--weighting", self.weighting, WEIGHTINGS)
        for option, value in (("--temperature", self.temperature), ("--learning-rate", self.learning_rate)):
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{option} must be a number above 0, not {value}.")
        if self.epochs < 1:
            raise UsageError(f"--epochs must be at least 1, not {self.epochs}.")
        if self.batch_size is not None and self.batch_size < 2:
            raise UsageError(
                f"--batch-size must be at least 2, since weights compare samples, not {self.batch_size}."
            )
        self._check_combination()

    @property
    def has_checkpoint(self) -> bool:
        return self.reference.lower().endswith(".safetensors")

    @property
    def has_trusted_source(self) -> bool:
        return self.reference not in BUILT_IN_REFERENCES and not self.has_checkpoint

    def _check_combination(self) -> None:
        inner_layer = self.layer not in (None, HEAD)
        if self.reference.lower().endswith((".pt", ".pth", ".bin", ".ckpt", ".pkl")):
            raise UsageError(
                "--reference does not read pickled checkpoints; save the weights as .safetensors."
            )
        if self.embeddings and (self.model or self.train != "head" or self.task == "clip"):
            raise UsageError(
                "--embeddings trains a classifier's head alone; leave out --model, --train and --task."
            )
        if inner_layer and self.train == "head":
            raise UsageError(
                f"--layer {self.layer} is frozen under --train head; add --train all or scratch."
            )
        if inner_layer and self.train == "all" and not self.has_checkpoint:
            raise UsageError(
                f"--layer {self.layer} starts out equal to the reference's, so no score has a direction; "
                "give a fine-tuned checkpoint as --reference, or use --train scratch."
            )


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def parse_votes(text: str | None) -> tuple[str, ...]:
    """The voters that `--votes` names, in a fixed order."""
    if text is None:
        return VOTERS
    named = [name.strip().lower().replace("-", "") for name in text.split(",")]
    for name in named:
        _check_choice("--votes", name, VOTERS)
    return tuple(voter for voter in VOTERS if voter in named)

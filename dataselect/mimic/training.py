"""Stage 1: train on batches that the mimic score reweights, and record every sample's score."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dataselect.arrays import Allocate, Checkpoint, NoCheckpoint
from dataselect.devices import torch_threads
from dataselect.errors import DataselectError
from dataselect.mimic import ranks
from dataselect.mimic.batches import Batch, Batches
from dataselect.mimic.learners import Classifier, Learner
from dataselect.mimic.score import GradMimic, batch_weights, residuals
from dataselect.progress import Advance, ignore

HEAD_RATE = 2e-3
SMALL_STEP = 1 << 25  # multiplications: about a millisecond, in which threads mostly wait for each other
WARM_UP = 0.05  # of the steps


@dataclass(frozen=True)
class Record:
    """Both are float32 [epochs, samples]."""

    scores: np.ndarray
    weights: np.ndarray  # softmax(m / τ) times the batch's size, so 1 is a uniform weight

    @classmethod
    def empty(cls, batches: Batches, allocate: Allocate = np.zeros) -> "Record":
        return cls(*(allocate((batches.epochs, batches.count), np.float32) for _ in range(2)))

    def add(self, batch: Batch, scores: Tensor, weights: Tensor) -> None:
        self.scores[batch.epoch, batch.rows] = ranks.gather(scores)[0].cpu().numpy()
        self.weights[batch.epoch, batch.rows] = ranks.gather(weights)[0].cpu().numpy() * len(batch.rows)


@dataclass(frozen=True)
class Scoring:
    mimic: GradMimic
    record: Record
    reweight: bool = True  # False is the control: scores are recorded, and every weight is equal


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine decay."""
    return min((step + 1) / (WARM_UP * steps), 1.0) * (1 + math.cos(math.pi * step / steps)) / 2


class Trainer:
    """AdamW on a learner; without `scoring`, plain training."""

    def __init__(
        self,
        learner: Learner,
        batches: Batches,
        scoring: Scoring | None = None,
        head_rate: float = HEAD_RATE,
        network_rate: float = 0.0,
    ) -> None:
        self.learner, self.batches, self.scoring, self.done = learner, batches, scoring, 0
        parts = ((learner.head, head_rate), (learner.network, network_rate))
        groups = [
            {"params": list(part.parameters()), "peak": rate} for part, rate in parts if part is not None
        ]
        self.optimiser = torch.optim.AdamW(groups, fused=True)

    def run(self, checkpoint: Checkpoint | None = None, advance: Advance = ignore) -> None:
        checkpoint = checkpoint or NoCheckpoint()
        if (saved := checkpoint.load()) is not None:
            self._restore(saved)
            advance(self.done)
        self.learner.train()
        products = self.batches.size * sum(weight.numel() for weight in self.learner.parameters())
        small = self.learner.network is None and products < SMALL_STEP
        with torch.random.fork_rng(devices=[]), torch_threads(1) if small else nullcontext():
            for batch in self.batches.after(self.done):
                self.step(batch)
                checkpoint.offer(self._state)
                advance(1)
        self.learner.eval()

    def step(self, batch: Batch) -> None:
        if self.learner.network is not None:  # dropout must repeat itself after a resume
            torch.manual_seed(hash((self.batches.seed, self.done, ranks.rank())))
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor(self.done, self.batches.steps)
        if not math.isfinite(self._backward(batch).item()):
            raise DataselectError(f"Training diverged at step {self.done + 1:,}; lower --learning-rate.")
        if ranks.world_size() > 1:
            ranks.average_gradients(self.learner.parameters())
        self.optimiser.step()
        self.done += 1

    def _backward(self, batch: Batch) -> Tensor:
        """Set the gradients, and return a number that is finite if they are."""
        loss = self._loss(batch)
        self.optimiser.zero_grad()
        loss.backward()
        return loss

    def _loss(self, batch: Batch) -> Tensor:
        if self.scoring is None:
            losses = self.learner(batch.inputs, batch.targets)
        else:
            step = self.learner.step(self.scoring.mimic, batch.inputs, batch.targets)
            self.scoring.record.add(batch, step.scores, step.weights)
            if self.scoring.reweight:
                return step.loss
            losses = step.losses
        return losses.sum() * (ranks.world_size() / len(batch.rows))

    def _state(self) -> dict[str, np.ndarray]:
        tensors = {f"model/{name}": value for name, value in self.learner.state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        arrays = {name: value.cpu().numpy() for name, value in tensors.items()}
        return arrays | (vars(self.scoring.record) if self.scoring else {}) | {"done": np.array([self.done])}

    def _restore(self, saved: Mapping[str, np.ndarray]) -> None:
        self.done = int(saved["done"][0])
        self.learner.load_state_dict(_under("model/", saved))
        moments: dict[int, dict[str, Tensor]] = {}
        for path, value in _under("optimiser/", saved).items():
            index, name = path.split("/")
            moments.setdefault(int(index), {})[name] = value
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        if self.scoring:
            self.scoring.record.scores[:], self.scoring.record.weights[:] = saved["scores"], saved["weights"]


class HeadTrainer(Trainer):
    """A classifier's head alone. The score's residuals are also the gradient's, so autograd is not needed."""

    @torch.no_grad()
    def _backward(self, batch: Batch) -> Tensor:
        head, features = self.learner.head, self.learner.features(batch.inputs)
        assert head is not None
        logits = F.linear(features, head.weight, head.bias)
        errors = residuals(logits, batch.targets)
        errors *= self._weights(batch, features, logits, errors)
        head.weight.grad = torch.mm(errors.T, features, out=head.weight.grad)
        head.bias.grad = errors.sum(0)
        return head.bias.grad[0]

    def _weights(self, batch: Batch, features: Tensor, logits: Tensor, errors: Tensor) -> Tensor | float:
        """[batch, 1], scaled for gradients that are averaged over the ranks."""
        world, head = ranks.world_size(), self.learner.head
        if self.scoring is not None and head is not None:
            scores = self.scoring.mimic.reference_head.scores(head, features, logits, errors)
            weights = batch_weights(scores, self.scoring.mimic.temperature)
            self.scoring.record.add(batch, scores, weights)
            if self.scoring.reweight:
                return (weights * world if world > 1 else weights).unsqueeze(1)
        return world / len(batch.rows)


def trainer_for(learner: Learner) -> type[Trainer]:
    return HeadTrainer if isinstance(learner, Classifier) and learner.network is None else Trainer


def _under(prefix: str, saved: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): torch.tensor(saved[name]) for name in saved if name.startswith(prefix)}

"""One SAE in training: its state, and the step that moves it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dataselect.devices import fast_dtype
from dataselect.sae.codes import Codes, batch_top_k, select
from dataselect.sae.gradients import Batch, Weights, gradient_numba, gradient_torch, over_blocks
from dataselect.sae.model import Sae, Scaler
from dataselect.sae.optimiser import adam_factors, adam_numba, adam_torch
from dataselect.sae.settings import SaeSettings, Schedule

PREFIXES = 10
POINT_SHARE = 0.8
START_L1 = 1.0
L1_GAIN = 0.05
THRESHOLD_GAIN = 0.05
SCALARS = ("step", "threshold", "l1")


def sample_levels(latents: int, rng: np.random.Generator) -> np.ndarray:
    """Matryoshka's prefixes for one step, as the first prefix that holds each latent.

    The last prefix is the whole dictionary. The other lengths have a Pareto tail, P(length > m) = 1/√m.
    """
    lengths = np.arange(1, latents)
    # Gumbel noise on the log-probabilities samples without replacement.
    keys = -1.5 * np.log(lengths) + rng.gumbel(size=len(lengths))
    count = min(PREFIXES, latents) - 1
    chosen = lengths[np.argpartition(-keys, count - 1)[:count]]
    return np.bincount(chosen, minlength=latents).cumsum()


def initial_weights(points: Tensor, x: Tensor, settings: SaeSettings, rng: np.random.Generator) -> Weights:
    """One latent per data point, scaled so that the tokens `x` decode to about the right length."""
    unit = torch.nn.functional.normalize
    noise = torch.from_numpy(rng.standard_normal(points.shape, np.float32)).to(points.device)
    decoder = unit(POINT_SHARE * unit(points) + (1 - POINT_SHARE) * unit(noise))
    scores = x @ decoder.T
    cut = 0.0
    if settings.kind == "relu":  # start at k active latents a token, not at half of them all
        cut = max(float(scores.flatten().kthvalue(len(x) * (len(decoder) - settings.k) + 1).values), 0)
    limit = len(decoder) if settings.kind == "relu" else settings.k
    decoded = select((scores - cut).to(fast_dtype(x.device)), limit).times(decoder)
    gain = float((decoded * x).sum() / decoded.square().sum()) if decoded.any() else 1.0
    return Weights(gain * decoder, decoder.new_full((len(decoder),), -gain * cut), decoder)


class Trainer:
    def __init__(
        self, settings: SaeSettings, schedule: Schedule, scaler: Scaler, weights: Weights, workers: int
    ) -> None:
        self.settings, self.schedule, self.scaler, self.workers = settings, schedule, scaler, workers
        self.device = weights.encoder.device
        self.sparse_kernels = self.device.type == "cpu"
        self.weights, self.gradient = weights, weights.zeros()
        self.mean, self.square = weights.zeros(), weights.zeros()  # Adam's moments
        self.fast_encoder = weights.encoder.to(fast_dtype(self.device), copy=True)
        self.last_fired = torch.zeros(schedule.latents, dtype=torch.int64, device=self.device)
        self.step = 0
        self.threshold = 0.0
        self.l1 = START_L1 if settings.kind == "relu" else 0.0

    def advance(self, tokens: Tensor) -> None:
        """Learn from one batch of the backbone's tokens."""
        batch = self.encode(tokens.to(self.device))
        if self.sparse_kernels:
            norm = gradient_numba(batch, self.weights.decoder, self.gradient, self.workers)
        else:
            norm = gradient_torch(batch, self.weights.decoder, self.gradient)
        self.descend(adam_factors(self.step, self.schedule.learning_rate(self.step), norm))
        self.track(batch.codes)
        self.step += 1

    def encode(self, tokens: Tensor, any_positive: bool = False) -> Batch:
        kind, k = self.settings.kind, self.settings.k
        limit = k if kind == "topk" else self.schedule.latents
        # BatchTopK's cut barely moves between batches, so only scores near or above it are candidates.
        floor = 0 if any_positive else 0.8 * self.threshold
        dead, bias = self.dead_latents(), self.weights.bias.to(self.fast_encoder.dtype)

        def encode_block(block: slice) -> tuple[Tensor, Codes, Codes | None]:
            x = self.scaler.apply(tokens[block])
            scores = torch.nn.functional.linear(x.to(bias.dtype), self.fast_encoder, bias)
            return x, select(scores, limit, floor), aux_codes(scores, dead, self.schedule.aux_k)

        xs, parts, aux = zip(*self.in_blocks(encode_block, len(tokens)), strict=True)
        codes = Codes.join(parts)
        if kind == "batchtopk":
            if floor and len(codes.values) < k * len(codes):
                return self.encode(tokens, any_positive=True)
            codes = batch_top_k(codes, k)
        levels = sample_levels(len(bias), np.random.default_rng([self.settings.seed, self.step, 3]))
        joined = Codes.join(aux) if len(dead) else None
        return Batch(torch.cat(xs), codes, joined, torch.from_numpy(levels).to(self.device), self.l1)

    def dead_latents(self) -> Tensor:
        idle = self.step - self.last_fired > self.schedule.dead_window
        return (idle & (self.settings.kind != "relu")).nonzero()[:, 0]

    def descend(self, factors: np.ndarray) -> None:
        adam = adam_numba if self.sparse_kernels else adam_torch

        def update(block: slice) -> None:
            adam(
                *(part.rows(block) for part in (self.weights, self.gradient, self.mean, self.square)), factors
            )
            self.fast_encoder[block] = self.weights.encoder[block]

        self.in_blocks(update, self.schedule.latents)

    def in_blocks(self, function: Callable[[slice], object], count: int) -> list:
        return over_blocks(function, count, self.workers) if self.sparse_kernels else [function(slice(count))]

    def track(self, codes: Codes) -> None:
        """Note which latents fired, follow BatchTopK's cut, and steer ReLU's penalty towards an L0 of k."""
        self.last_fired.index_fill_(0, codes.latents, self.step)
        if self.settings.kind == "batchtopk" and len(codes.values):
            self.threshold += max(THRESHOLD_GAIN, 1 / (self.step + 1)) * (
                float(codes.values.min()) - self.threshold
            )
        excess = len(codes.values) / (len(codes) * self.settings.k) - 1
        self.l1 *= math.exp(L1_GAIN * min(excess, 1))

    def sae(self) -> Sae:
        return Sae(self.settings.kind, self.settings.k, self.threshold, self.scaler, *self.weights)

    def tensors(self) -> dict[str, Tensor]:
        groups = {"weights": self.weights, "mean": self.mean, "square": self.square}
        named = {f"{group}_{name}": t for group, part in groups.items() for name, t in part._asdict().items()}
        return {**named, "last_fired": self.last_fired}

    def state(self) -> dict[str, np.ndarray]:
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors().items()}
        return arrays | {name: np.array([getattr(self, name)]) for name in SCALARS}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(torch.tensor(state[name]))
        for name in SCALARS:
            setattr(self, name, state[name].item())
        self.fast_encoder.copy_(self.weights.encoder)


def aux_codes(scores: Tensor, dead: Tensor, k: int) -> Codes | None:
    """AuxK's codes: each token's k largest scores among the dead latents."""
    if not len(dead):
        return None
    codes = select(scores.index_select(1, dead), k)
    return replace(codes, latents=dead[codes.latents])

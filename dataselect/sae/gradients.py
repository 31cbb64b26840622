"""The gradient of the loss, at a cost that follows the non-zeros and not the number of latents.

With x̂_p decoded from the first p latents, the loss per token and dimension is

    mean over prefixes p of ‖x̂_p − x‖²                   Matryoshka
    + AUX_WEIGHT · ‖ê − (x − x̂)‖²                        AuxK: dead latents decode ê; x − x̂ is a constant
    + l1 · Σ values                                       ReLU only
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dataselect.sae import kernels
from dataselect.sae.codes import Codes, offsets_of
from dataselect.sae.crew import Crew

AUX_WEIGHT = 1 / 32


class Weights(NamedTuple):
    """The trained tensors, or anything of their shapes."""

    encoder: Tensor  # [latents, width]
    bias: Tensor  # [latents]
    decoder: Tensor  # [latents, width]

    def zeros(self) -> "Weights":
        return Weights(*map(torch.zeros_like, self))

    def to(self, device: torch.device) -> "Weights":
        return Weights(*(tensor.to(device) for tensor in self))

    def arrays(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self]


@dataclass(frozen=True)
class Batch:
    """All that the loss depends on, the decoder aside."""

    x: Tensor  # float32 [tokens, width]
    codes: Codes
    aux: Codes | None  # the dead latents' codes
    levels: Tensor  # int64 [latents]: the first prefix that holds each latent
    l1: float

    @cached_property
    def prefixes(self) -> int:
        return int(self.levels[-1]) + 1


class Term(NamedTuple):
    """One sum of squared errors, by latent, as `kernels.add_gradients` takes it."""

    starts: np.ndarray  # [latents + 2]
    tokens: np.ndarray  # this and the next three: [non-zeros]
    slopes: np.ndarray
    error_rows: np.ndarray
    values: np.ndarray
    errors: np.ndarray  # [tokens × prefixes, width]


def gradient_numba(batch: Batch, decoder: Tensor, gradient: Weights, crew: Crew) -> float:
    """Fill `gradient`, which must be zero, and return its norm."""
    x, directions, prefixes = batch.x.numpy(), decoder.numpy(), batch.prefixes
    terms = [nested_term(x, batch.codes, directions, batch.levels.numpy(), 1 / prefixes, crew)]
    terms[0].slopes[:] += batch.l1 / x.size
    if batch.aux is not None:
        residuals, one_level = -terms[0].errors[prefixes - 1 :: prefixes], np.zeros(len(decoder), np.int64)
        terms.append(nested_term(residuals, batch.aux, directions, one_level, AUX_WEIGHT, crew))
    arrays = gradient.arrays()

    def fill(block: slice) -> float:
        for term in terms:
            kernels.add_gradients(block.start, block.stop, x, *term, *arrays)
        return kernels.project(block.start, block.stop, directions, *arrays)

    return sum(crew.over_blocks(fill, len(decoder))) ** 0.5


def nested_term(
    targets: np.ndarray, codes: Codes, decoder: np.ndarray, levels: np.ndarray, weight: float, crew: Crew
) -> Term:
    offsets, latents, values = codes.offsets.numpy(), codes.latents.numpy(), codes.values.numpy()
    prefixes, width = levels[-1] + 1, targets.shape[1]
    errors = torch.empty(len(codes), prefixes, width).numpy()  # torch aligns to cache lines; numpy does not
    slopes, tokens, entries = np.empty_like(values), np.empty_like(latents), np.empty_like(latents)
    arrays = targets, offsets, latents, values, decoder, levels, errors, slopes
    crew.over_blocks(lambda block: kernels.nested_errors(block.start, block.stop, *arrays), len(codes))

    starts = np.zeros(len(decoder) + 2, np.int64)
    kernels.transpose(offsets, latents, starts, tokens, entries)
    error_rows = tokens * prefixes + levels.repeat(np.diff(starts[:-1]))
    scale = np.float32(2 * weight / targets.size)
    slopes, values = scale * slopes[entries], scale * values[entries]
    return Term(starts, tokens, slopes, error_rows, values, errors.reshape(-1, width))


def gradient_triton(batch: Batch, decoder: Tensor, gradient: Weights) -> float:
    """The same on a GPU."""
    residuals = -add_term(batch, batch.x, batch.codes, 1 / batch.prefixes, decoder, gradient)[:, -1]
    if batch.aux is not None:
        flat = replace(batch, levels=torch.zeros_like(batch.levels), l1=0)
        add_term(flat, residuals, batch.aux, AUX_WEIGHT, decoder, gradient)
    gradient.decoder.addcmul_(torch.linalg.vecdot(gradient.decoder, decoder)[:, None], decoder, value=-1)
    return float(torch.nn.utils.get_total_norm(gradient))


def add_term(
    batch: Batch, targets: Tensor, codes: Codes, weight: float, decoder: Tensor, gradient: Weights
) -> Tensor:
    """Add the gradient of one sum of squared errors. Returns the errors [tokens, prefixes, width]."""
    from dataselect.gpu.sae_gradients import add_rows, nested_errors

    levels, prefixes, size = batch.levels[codes.latents], batch.prefixes, targets.numel()
    errors, slopes = nested_errors(targets, codes, levels, prefixes, decoder)
    latents, order = codes.latents.int().sort(stable=True)
    starts = torch.searchsorted(latents, torch.arange(len(decoder) + 1, device=decoder.device))
    tokens = torch.searchsorted(codes.offsets, order, right=True) - 1
    slopes, values = (2 * weight * slopes[order] + batch.l1) / size, 2 * weight / size * codes.values[order]
    add_rows(gradient.encoder, batch.x, starts, tokens, slopes)
    add_rows(gradient.bias[:, None], targets.new_ones(len(codes), 1), starts, tokens, slopes)
    add_rows(gradient.decoder, errors, starts, tokens * prefixes + levels[order], values)
    return errors


def gradient_torch(batch: Batch, decoder: Tensor, gradient: Weights) -> float:
    """The same on any device. Autograd takes the loss back to the decoder and the non-zeros' values."""
    sets = [batch.codes] if batch.aux is None else [batch.codes, batch.aux]
    with torch.enable_grad():
        free = decoder.detach().requires_grad_()
        sets = [replace(codes, values=codes.values.detach().requires_grad_()) for codes in sets]
        loss = sparse_loss(batch, free / free.norm(dim=1, keepdim=True), *sets)
        by_decoder, *slopes = torch.autograd.grad(loss, [free, *(codes.values for codes in sets)])
    gradient.decoder.add_(by_decoder)
    x_and_one = torch.nn.functional.pad(batch.x, (0, 1), value=1)
    for codes, slope in zip(sets, slopes, strict=True):
        by_encoder = replace(codes, values=slope).transposed(len(decoder)).times(x_and_one)
        gradient.encoder.add_(by_encoder[:, :-1])
        gradient.bias.add_(by_encoder[:, -1])
    return float(torch.nn.utils.get_total_norm(gradient))


def sparse_loss(batch: Batch, decoder: Tensor, codes: Codes, aux: Codes | None = None) -> Tensor:
    prefixes = batch.prefixes
    bags = codes.rows() * prefixes + batch.levels[codes.latents]
    by_level = replace(codes, offsets=offsets_of(torch.bincount(bags, minlength=len(codes) * prefixes)))
    errors = by_level.times(decoder).view(len(codes), prefixes, -1).cumsum(1) - batch.x[:, None]
    loss = errors.square().mean() + batch.l1 * codes.values.sum() / batch.x.numel()
    if aux is not None:
        loss = loss + AUX_WEIGHT * (aux.times(decoder) + errors[:, -1].detach()).square().mean()
    return loss

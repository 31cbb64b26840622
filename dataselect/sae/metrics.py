"""How sparse and how faithful an SAE is, on images that it was not trained on."""

import math

import numpy as np
import torch
from torch import Tensor

from dataselect.sae.batches import positions_of, read_tokens
from dataselect.sae.model import Sae
from dataselect.threads import ordered_map

CHUNK = 1024  # tokens
CKNNA_TOKENS = 1024
CKNNA_NEIGHBORS = 10
FAIR_FIRINGS = 512


def measure(
    sae: Sae, tokens: np.ndarray, held_out: np.ndarray, trained: np.ndarray, workers: int
) -> dict[str, float]:
    """The metrics over all patches of the `held_out` images, in the scaler's units."""
    patches = tokens.shape[1]
    positions = positions_of(held_out, patches)
    totals = add_up(sae, tokens, positions, workers)
    variance = totals["square"] - totals["sum"].square().sum() / len(positions)
    # Few held-out images cannot tell a dead latent from a rare one, so training images join them, with
    # enough tokens that an average latent would fire FAIR_FIRINGS times.
    extra = trained[: math.ceil(FAIR_FIRINGS * sae.latents / (sae.k * patches))]
    firings = totals["firings"] + add_up(sae, tokens, positions_of(extra, patches), workers)["firings"]
    return {
        "l0": float(totals["firings"].sum() / len(positions)),
        "dead_share": float((firings == 0).float().mean()),
        "unused_share": float((totals["firings"] == 0).float().mean()),
        "normalised_mse": float(totals["error"] / variance) if variance > 0 else 0.0,
        "cosine": float(totals["cosine"] / len(positions)),
        "outlier_share": float(totals["outliers"] / len(positions)),
        "cknna": code_alignment(sae, read_tokens(tokens, spread_over(positions, CKNNA_TOKENS))),
    }


def add_up(sae: Sae, tokens: np.ndarray, positions: np.ndarray, workers: int) -> dict[str, Tensor]:
    chunks = np.array_split(np.sort(positions), math.ceil(len(positions) / CHUNK))
    totals: dict[str, Tensor] = {}
    for sums in ordered_map(lambda chunk: chunk_sums(sae, read_tokens(tokens, chunk)), chunks, workers):
        totals = {name: totals.get(name, 0) + value.cpu().double() for name, value in sums.items()}
    return totals


def chunk_sums(sae: Sae, tokens: Tensor) -> dict[str, Tensor]:
    tokens = tokens.to(sae.decoder.device)
    codes, x = sae.encode(tokens), sae.scaler.apply(tokens)
    decoded = codes.times(sae.decoder)
    return {
        "firings": torch.bincount(codes.latents, minlength=sae.latents),
        "error": (decoded - x).square().sum(),
        "cosine": torch.cosine_similarity(decoded, x).sum(),
        "outliers": (x.norm(dim=1) > 0.9999 * sae.scaler.limit).sum(),
        "square": x.square().sum(),
        "sum": x.sum(0),
    }


def spread_over(positions: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(positions)[:count]


def code_alignment(sae: Sae, tokens: Tensor) -> float:
    """CKNNA between tokens and their codes, both under the cosine kernel."""
    tokens = tokens.to(sae.decoder.device)
    codes = sae.encode(tokens)
    columns = sae.decoder.new_zeros(sae.latents, len(codes))
    columns[codes.latents, codes.rows()] = codes.values
    x = sae.scaler.apply(tokens)
    return cknna(cosines(x @ x.T), cosines(codes.times(columns)))


def cosines(products: Tensor) -> Tensor:
    lengths = products.diagonal().sqrt().clamp(min=1e-12)
    return (products / lengths / lengths[:, None]).cpu()


def cknna(first: Tensor, second: Tensor, k: int = CKNNA_NEIGHBORS) -> float:
    """Centred kernel nearest-neighbour alignment of two kernel matrices: CKA over mutual neighbours only."""
    a, b = (centred_neighbors(kernel.double(), min(k, len(kernel) - 1)) for kernel in (first, second))
    norms = a.norm() * b.norm()
    return float((a * b).sum() / norms) if norms > 0 else 0.0


def centred_neighbors(kernel: Tensor, k: int) -> Tensor:
    """The kernel less each row's mean, kept only at each row's k nearest others."""
    nearest = kernel.clone().fill_diagonal_(-torch.inf).topk(k).indices
    centred = kernel - kernel.mean(1, keepdim=True)
    return torch.zeros_like(kernel).scatter_(1, nearest, centred.gather(1, nearest))

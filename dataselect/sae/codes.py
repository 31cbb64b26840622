"""Sparse codes, and picking them out of an encoder's output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dataselect.devices import has_triton

BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}
MOST_FUSED = 128  # the largest k that the Triton kernel takes; its cost grows as k²


@dataclass(frozen=True)
class Codes:
    """Each token's active latents, as CSR with ascending latents in each row."""

    offsets: Tensor  # int64 [tokens + 1]
    latents: Tensor  # int64 [non-zeros]
    values: Tensor  # float32 [non-zeros], positive

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def rows(self) -> Tensor:
        """The token of each non-zero."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def least(self) -> float:
        return float(self.values.min()) if len(self.values) else 0.0

    def where(self, keep: Tensor) -> "Codes":
        """Only the non-zeros that the mask keeps."""
        kept = keep.nonzero()[:, 0]
        return Codes(torch.searchsorted(kept, self.offsets), self.latents[kept], self.values[kept])

    def transposed(self, latents: int) -> "Codes":
        """One row per latent, listing the tokens on which it fired."""
        order = self.latents.argsort(stable=True)
        counts = torch.bincount(self.latents, minlength=latents)
        return Codes(offsets_of(counts), self.rows()[order], self.values[order])

    def times(self, table: Tensor) -> Tensor:
        """The product of these codes, as a sparse matrix, with `table`."""
        return torch.nn.functional.embedding_bag(
            self.latents, table, self.offsets[:-1], mode="sum", per_sample_weights=self.values
        )

    @classmethod
    def join(cls, parts: Sequence["Codes"]) -> "Codes":
        if len(parts) == 1:
            return parts[0]
        return cls(
            offsets_of(torch.cat([part.offsets.diff() for part in parts])),
            torch.cat([part.latents for part in parts]),
            torch.cat([part.values for part in parts]),
        )


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def select(scores: Tensor, k: int, floor: float = 0) -> Codes:
    """Each row's k largest scores, as far as they are above `floor`, which is 0 or more."""
    choose = select_numba if scores.device.type == "cpu" else select_torch
    return choose(scores, min(k, scores.shape[1]), floor)


def top_latents(scores: Tensor, k: int) -> Tensor:
    """int64 [tokens, k]: where each row's k largest scores are, as far as they are positive. In no order."""
    if has_triton(scores.device) and scores.dtype == torch.bfloat16 and k <= MOST_FUSED:
        from dataselect.gpu.top_k import top_columns

        return top_columns(scores, k)
    return scores.topk(k, sorted=False).indices


def select_torch(scores: Tensor, k: int, floor: float) -> Codes:
    firsts = torch.arange(len(scores) + 1, device=scores.device)
    if k == scores.shape[1]:
        rows, latents = (scores > floor).nonzero(as_tuple=True)
        return Codes(
            torch.searchsorted(rows.contiguous(), firsts), latents.contiguous(), scores[rows, latents].float()
        )
    latents = top_latents(scores, k).sort().values
    values = scores.gather(1, latents).flatten()
    return Codes(k * firsts, latents.flatten(), values.float()).where(values > floor)


def select_numba(scores: Tensor, k: int, floor: float) -> Codes:
    from dataselect.sae import kernels  # numba is slow to import

    bits = scores.contiguous().view(BITS[scores.dtype]).numpy()
    floor_bits = int(torch.tensor(floor, dtype=scores.dtype).view(BITS[scores.dtype]))
    room = len(bits) * k + bits.shape[1]
    offsets, latents = np.empty(len(bits) + 1, np.int64), np.empty(room, np.int64)
    values = np.empty(room, bits.dtype)
    groups = min(max(kernels.GROUPS, 2 ** math.ceil(math.log2(2 * k))), bits.shape[1])
    scratch = np.empty(groups, bits.dtype), np.empty(groups + 1, np.uint16)
    kernels.select_largest(bits, k, floor_bits, offsets, latents, values, *scratch)
    return Codes(
        torch.from_numpy(offsets),
        torch.from_numpy(latents[: offsets[-1]].copy()),
        torch.from_numpy(values[: offsets[-1]]).view(scores.dtype).to(torch.float32, copy=True),
    )


def batch_top_k(codes: Codes, k: int) -> Codes:
    """BatchTopK: the largest non-zeros of the whole batch, k per token on average, with their ties."""
    surplus = len(codes.values) - k * len(codes)
    if surplus <= 0:
        return codes
    return codes.where(codes.values >= codes.values.kthvalue(surplus + 1).values)

"""A trained sparse autoencoder: patch tokens in, sparse codes and an image's concepts out."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from json import dumps, loads

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dataselect.arrays import Concepts
from dataselect.devices import fast_dtype
from dataselect.errors import DataselectError
from dataselect.sae.codes import Codes, select, select_torch, top_latents
from dataselect.sae.settings import KINDS, MAX_LATENTS

FORMAT = 1
BLOCK_SCORES = 1 << 29  # on a GPU at a time
OUTLIER = 3.0  # times the usual distance from the centre
NOT_AN_SAE = "The file is not an SAE saved by dataselect; write one with `dataselect train-sae -o FILE`."


@dataclass(frozen=True, eq=False)
class Scaler:
    """Gives every backbone's tokens zero mean and unit mean variance per dimension.

    Some ViTs hold a few tokens at tens of times the usual length. They would rule the scale, the loss and
    each image's maxima, so they are left out of the fit and pulled in to `OUTLIER` times the usual length.
    """

    centre: Tensor  # float32 [width]
    scale: Tensor  # float32 []

    @classmethod
    def fit(cls, tokens: Tensor) -> "Scaler":
        tokens = tokens.float()
        distances = (tokens - tokens[:256].median(0).values).norm(dim=1)
        usual = tokens[distances <= OUTLIER * distances.median()]
        centre = usual.mean(0)
        spread = (usual - centre).square().mean().sqrt()
        return cls(centre, torch.where(spread > 1e-20, 1 / spread, 1))

    @property
    def limit(self) -> float:
        """The greatest length of a scaled token."""
        return OUTLIER * math.sqrt(len(self.centre))

    def apply(self, tokens: Tensor) -> Tensor:
        x = tokens.to(torch.float32, copy=True).sub_(self.centre)
        lengths = x.norm(dim=-1, keepdim=True)
        if not math.isfinite(lengths.sum()):
            raise DataselectError("The backbone gave tokens that are not finite; use another --backbone.")
        return x.mul_(torch.minimum(self.scale, self.limit / lengths))

    def undo(self, x: Tensor) -> Tensor:
        return x / self.scale + self.centre

    def to(self, device: torch.device | str) -> "Scaler":
        return Scaler(self.centre.to(device), self.scale.to(device))


@dataclass(frozen=True, eq=False)
class Sae:
    """Never changed once made, so threads can share one."""

    kind: str
    k: int
    threshold: float  # BatchTopK's cut at inference; 0 for the other kinds
    scaler: Scaler
    encoder: Tensor  # float32 [latents, width]
    bias: Tensor  # float32 [latents]
    decoder: Tensor  # float32 [latents, width], unit rows

    @property
    def latents(self) -> int:
        return self.encoder.shape[0]

    @property
    def width(self) -> int:
        return self.encoder.shape[1]

    def to(self, device: torch.device | str) -> "Sae":
        weights = {name: getattr(self, name).to(device) for name in ("encoder", "bias", "decoder")}
        moved = replace(self, scaler=self.scaler.to(device), **weights)
        _ = moved._fast_weights  # now, or one thread's stream might read them while another's writes
        return moved

    @cached_property
    def _fast_weights(self) -> tuple[Tensor, Tensor]:
        dtype = fast_dtype(self.encoder.device)
        return self.encoder.to(dtype), self.bias.to(dtype)

    def encode(self, tokens: Tensor) -> Codes:
        """The codes of a backbone's tokens, [tokens, width]."""
        limit = self.k if self.kind == "topk" else self.latents
        return select(self._scores(self._scaled(tokens)), limit, self.threshold)

    def _scaled(self, tokens: Tensor) -> Tensor:
        return self.scaler.apply(tokens.detach().to(self.encoder.device)).to(self._fast_weights[0].dtype)

    def _scores(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, *self._fast_weights)

    def decode(self, codes: Codes) -> Tensor:
        """The tokens that the codes stand for, as float32 in the backbone's units."""
        return self.scaler.undo(codes.times(self.decoder))

    def concepts(self, tokens: Tensor) -> Concepts:
        """Each latent's maximum over an image's patches, from tokens [images, patches, width]."""
        return self._concepts_by_image(tokens) if self.encoder.is_cpu else self._concepts_by_block(tokens)

    def _concepts_by_block(self, tokens: Tensor) -> Concepts:
        """Many images to a product, which is padded to one shape. Only non-zeros leave the device."""
        images = max(BLOCK_SCORES // (tokens.shape[1] * max(self.latents, 8192)), 1)
        x = self._scaled(tokens)
        if short := -len(x) % images:
            x = torch.cat([x, x.new_zeros(short, *x.shape[1:])])
        maxima = torch.cat([self._pooled(self._scores(block)) for block in x.split(images)])
        codes = select_torch(maxima[: len(tokens)], self.latents, self.threshold)
        offsets, latents, values = (
            each.cpu().numpy() for each in (codes.offsets, codes.latents.short(), codes.values)
        )
        return Concepts(offsets, latents.view(np.uint16), values, self.latents)

    def _pooled(self, scores: Tensor) -> Tensor:
        """From [images, patches, latents], each latent's maximum over the patches that select it."""
        if self.kind != "topk":
            return scores.amax(1)
        latents = top_latents(scores.flatten(0, 1), self.k).view(*scores.shape[:2], -1)
        maxima, values = self.bias.new_zeros(len(scores), self.latents), scores.gather(2, latents).float()
        return maxima.scatter_reduce_(1, latents.flatten(1), values.flatten(1), "amax")

    def _concepts_by_image(self, tokens: Tensor) -> Concepts:
        maxima = self.bias.new_zeros(len(tokens), self.latents)
        # A matrix product rounds by its shape, so each image gets its own, whatever the batch.
        for row, patches in zip(maxima, tokens, strict=True):
            codes = self.encode(patches)
            row.scatter_reduce_(0, codes.latents, codes.values, "amax")
        return Concepts.from_dense(maxima.numpy())

    def to_bytes(self, metadata: dict[str, str]) -> bytes:
        """A safetensors file. `metadata` is the caller's, and comes back from `from_bytes`."""
        own = self.to("cpu")
        tensors = {"encoder": own.encoder, "bias": own.bias, "decoder": own.decoder, **vars(own.scaler)}
        header = {"format": FORMAT, "kind": self.kind, "k": self.k, "threshold": self.threshold}
        # One entry, since safetensors writes several in a random order, and equal SAEs must hash alike.
        entry = dumps({**header, "metadata": metadata}, sort_keys=True)
        return safetensors.torch.save(tensors, {"dataselect.sae": entry})

    @classmethod
    def from_bytes(cls, data: bytes) -> tuple["Sae", dict[str, str]]:
        try:
            tensors = safetensors.torch.load(data)
            header = read_header(data)
            scaler = Scaler(tensors.pop("centre"), tensors.pop("scale"))
            sae = cls(header["kind"], header["k"], header["threshold"], scaler, **tensors)
            if is_sound(sae):
                return sae, dict(header["metadata"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            pass
        raise DataselectError(NOT_AN_SAE)


def read_header(data: bytes) -> dict:
    """Our entry in a safetensors file's metadata, which the library reads only from a path."""
    length = int.from_bytes(data[:8], "little")
    header = loads(loads(data[8 : 8 + length])["__metadata__"]["dataselect.sae"])
    if header["format"] > FORMAT:
        raise DataselectError(f"The SAE file has the newer format {header['format']}; upgrade dataselect.")
    return header


def is_sound(sae: Sae) -> bool:
    """Whether the parts fit together. The kernels check no bounds."""
    latents, width = sae.encoder.shape
    tensors = [sae.encoder, sae.decoder, sae.bias, sae.scaler.centre, sae.scaler.scale]
    shapes = [(latents, width), (latents, width), (latents,), (width,), ()]
    return (
        [tensor.shape for tensor in tensors] == shapes
        and all(tensor.dtype == torch.float32 and np.isfinite(tensor.numpy()).all() for tensor in tensors)
        and sae.kind in KINDS
        and isinstance(sae.k, int)
        and 1 <= sae.k <= latents <= MAX_LATENTS
        and sae.threshold >= 0
    )

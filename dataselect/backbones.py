"""timm and open_clip image models behind one Protocol."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from dataselect.cpu_layers import fastest_attention, pack_linear_layers
from dataselect.devices import fast_dtype, has_triton
from dataselect.errors import DataselectError, UsageError
from dataselect.model_names import SHORT_NAMES, ModelSpec, is_open_clip


class Tower(Protocol):
    """An image model as its library builds it, in float32."""

    module: Any
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def embed(self, pixels: Tensor) -> Tensor:
        """One vector per image, from normalised pixels [images, 3, size, size]."""

    def look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The last block's patch tokens before the final norm [images, patches, width], and `embed`."""


class TimmTower:
    def __init__(self, module: Any, size: int) -> None:
        self.module, self.size = module, size
        self.mean, self.std = module.pretrained_cfg["mean"], module.pretrained_cfg["std"]

    def embed(self, pixels: Tensor) -> Tensor:
        return self._pool(self.module.forward_features(pixels))

    def look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        final, (tokens,) = self.module.forward_intermediates(pixels, indices=1, norm=False, output_fmt="NLC")
        return tokens, self._pool(final)

    def _pool(self, final: Tensor) -> Tensor:
        if getattr(self.module, "cls_token", None) is not None and final.ndim == 3:
            return final[:, 0]  # timm would average DINOv3's patches instead
        return self.module.forward_head(final, pre_logits=True)


class ClipTower:
    def __init__(self, clip: Any) -> None:
        self.module = clip.visual
        self.size = int(np.min(self.module.image_size))
        self.mean, self.std = self.module.preprocess_cfg["mean"], self.module.preprocess_cfg["std"]

    def embed(self, pixels: Tensor) -> Tensor:
        output = self.module(pixels)
        return output[0] if isinstance(output, tuple) else output

    def look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.module.forward_intermediates(pixels, indices=1, output_fmt="NLC")
        return output["image_intermediates"][0], output["image_features"]


def load_tower(spec: ModelSpec) -> Tower:
    return ClipTower(load_clip(spec)) if is_open_clip(spec) else _load_timm(spec)


def clip_name(spec: ModelSpec) -> tuple[str, str | None]:
    """The model and weights as open_clip's `create_model` and `get_tokenizer` take them."""
    name = spec.full_name
    if os.path.isabs(name):
        return f"local-dir:{name}", None
    architecture, _, weights = name.partition(":")
    return (name, None) if architecture == "hf-hub" else (architecture, weights)


def load_clip(spec: ModelSpec) -> Any:
    """Both towers of an open_clip model. Missing weights and the wrong activation are errors."""
    import open_clip

    name, weights = clip_name(spec)
    if weights is not None:
        _check_clip_name(open_clip, name, weights)
    try:
        return open_clip.create_model(
            name, weights, force_image_size=spec.image_size, require_pretrained=True
        ).eval()
    except Exception as error:
        raise _not_loaded(spec, error) from error


def _check_clip_name(open_clip: Any, architecture: str, weights: str) -> None:
    config = open_clip.get_model_config(architecture)
    if config is None:
        raise UsageError(
            f"open_clip has no architecture {architecture}; `open_clip.list_models()` names them."
        )
    if os.path.isfile(weights):
        return
    trained = open_clip.get_pretrained_cfg(architecture, weights)
    if not trained:
        known = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "a file's path"
        raise UsageError(f"open_clip has no weights '{weights}' for {architecture}; use one of: {known}.")
    if trained.get("quick_gelu", False) != config.get("quick_gelu", False):
        other = (
            f"{architecture}-quickgelu"
            if trained.get("quick_gelu")
            else architecture.replace("-quickgelu", "")
        )
        raise UsageError(
            f"The {weights} weights need another activation than {architecture}'s; use {other}:{weights}."
        )


def _load_timm(spec: ModelSpec) -> TimmTower:
    import timm

    name = f"local-dir:{spec.name}" if os.path.isabs(spec.name) else spec.full_name
    if ":" not in name and not timm.is_model(name):
        raise UsageError(
            f"There is no model or folder named {name}; use a timm name, open_clip's ARCHITECTURE:WEIGHTS, "
            f"or one of {', '.join(SHORT_NAMES)}."
        )
    try:
        module: Any = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except Exception as error:
        raise _not_loaded(spec, error) from error
    size = spec.image_size or module.pretrained_cfg["input_size"][-1]
    if hasattr(module, "set_input_size"):
        module.set_input_size(img_size=(size, size))
    return TimmTower(module, size)


def _not_loaded(spec: ModelSpec, error: Exception) -> DataselectError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    remedy = "check the network and `hf auth login`, or give a folder that holds them"
    if "dinov3" in spec.name and not os.path.isabs(spec.name):
        remedy = f"accept the licence at huggingface.co/timm/{spec.full_name} if it asks, {remedy}"
    return DataselectError(f"The weights of {spec.name} could not be loaded ({cause}); {remedy}.")


def normalise(tower: Tower, images: Tensor) -> Tensor:
    """uint8 [images, size, size, 3] as the float32 [images, 3, size, size] that the tower expects."""
    mean, std = (_in_bytes(tuple(values), images.device) for values in (tower.mean, tower.std))
    return (images - mean).div_(std).permute(0, 3, 1, 2)


@cache
def _in_bytes(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, since a copy from the host would wait for the device's work."""
    return (255 * torch.tensor(values)).to(device)


@dataclass(frozen=True)
class Backbone:
    """A frozen tower on a device, in that device's fastest precision. Threads may share it."""

    tower: Tower
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def load(cls, spec: ModelSpec, device: torch.device) -> "Backbone":
        return cls.tuned(load_tower(spec), device)

    @classmethod
    def tuned(cls, tower: Tower, device: torch.device) -> "Backbone":
        """Changes the tower's module in place."""
        dtype = fast_dtype(device)
        tower.module.requires_grad_(False).to(device)
        if has_triton(device):
            from dataselect.gpu.layers import fuse_layers

            fuse_layers(tower.module)
        _cast_weights(tower.module, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16 and torch.backends.mkldnn.is_available():
            pack_linear_layers(tower.module)
        return cls(tower, device, dtype)

    @property
    def size(self) -> int:
        return self.tower.size

    @property
    def has_patches(self) -> bool:
        trunk = getattr(self.tower.module, "trunk", self.tower.module)
        return any(hasattr(trunk, name) for name in ("num_prefix_tokens", "class_embedding"))

    @torch.inference_mode()
    def embed(self, images: np.ndarray | Tensor) -> Tensor:
        with fastest_attention(self.device, self.dtype):
            return self.tower.embed(self._pixels(images))

    @torch.inference_mode()
    def look(self, images: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """Patch tokens in bf16, whatever the device computes in, and embeddings."""
        with fastest_attention(self.device, self.dtype):
            tokens, embeddings = self.tower.look(self._pixels(images))
        return tokens.bfloat16().contiguous(), embeddings

    def _pixels(self, images: np.ndarray | Tensor) -> Tensor:
        return normalise(self.tower, torch.as_tensor(images, device=self.device)).to(self.dtype)


def _cast_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the layers that have weights. Rotary position tables have none, and keep their precision."""
    for layer in module.modules():
        for weight in layer.parameters(recurse=False):
            weight.data = weight.data.to(dtype)
        if isinstance(layer, nn.BatchNorm2d):
            layer.to(dtype)
        if isinstance(layer, nn.Conv2d):  # images arrive channels last
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)

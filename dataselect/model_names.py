"""What a model's name means, worked out without importing torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dataselect.errors import UsageError

DEFAULT_BACKBONE = "dinov2-small"
LARGEST_IMAGE_SIZE = 2048

# short name: (timm name or open_clip ARCHITECTURE:WEIGHTS, token width, patch side, image side)
SHORT_NAMES = {
    "dinov2-small": ("vit_small_patch14_dinov2.lvd142m", 384, 14, 224),
    "dinov2-base": ("vit_base_patch14_dinov2.lvd142m", 768, 14, 224),
    "dinov2-large": ("vit_large_patch14_dinov2.lvd142m", 1024, 14, 224),
    "dinov3-small": ("vit_small_patch16_dinov3.lvd1689m", 384, 16, 256),
    "dinov3-base": ("vit_base_patch16_dinov3.lvd1689m", 768, 16, 256),
    "dinov3-large": ("vit_large_patch16_dinov3.lvd1689m", 1024, 16, 256),
    "clip-b32": ("ViT-B-32-quickgelu:openai", 768, 32, 224),
    "clip-b16": ("ViT-B-16-quickgelu:openai", 768, 16, 224),
    "clip-l14": ("ViT-L-14-quickgelu:openai", 1024, 14, 224),
    "siglip-base": ("ViT-B-16-SigLIP:webli", 768, 16, 224),
    "siglip2-base": ("ViT-B-16-SigLIP2:webli", 768, 16, 224),
}
ALIASES = {"dinov2": "dinov2-small", "dinov3": "dinov3-base", "clip": "clip-b32", "siglip": "siglip-base"}


@dataclass(frozen=True)
class ModelSpec:
    """A model and the side of the square images that it sees. Make one with `parse`."""

    name: str  # a short name, a timm name, ARCHITECTURE:WEIGHTS, hf-hub:REPO, or an absolute folder
    image_size: int | None = None  # None for the model's own

    @classmethod
    def parse(cls, name: str | os.PathLike[str], image_size: int | None = None) -> "ModelSpec":
        """One spelling per model, so that its cached outputs are shared."""
        if image_size is not None and not 16 <= image_size <= LARGEST_IMAGE_SIZE:
            raise UsageError(f"--image-size must be between 16 and {LARGEST_IMAGE_SIZE}, not {image_size}.")
        name = os.fspath(name)
        name = ALIASES.get(name.lower(), name)
        for short, (full, _, _, side) in SHORT_NAMES.items():
            if name.lower() in (short, full.lower()):
                return cls(short, image_size or side)
        architecture, _, weights = name.partition(":")
        if os.path.isfile(weights):
            return cls(f"{architecture}:{os.path.abspath(weights)}", image_size)
        return cls(os.path.abspath(name) if os.path.isdir(name) else name, image_size)

    @property
    def full_name(self) -> str:
        return SHORT_NAMES[self.name][0] if self.name in SHORT_NAMES else self.name

    @property
    def identity(self) -> dict[str, Any]:
        """For fingerprints: local weights count by their files' stamps, not by where they lie."""
        architecture, _, weights = self.name.partition(":")
        name = self.name
        if os.path.isabs(self.name):
            name = f"local weights {_stamp(sorted(Path(self.name).glob('*')))}"
        elif os.path.isabs(weights):
            name = f"{architecture} with local weights {_stamp([Path(weights)])}"
        return {"backbone": name, "image_size": self.image_size}

    def likely_shape(self) -> tuple[int, int]:
        """Patches and width, for disk estimates; ViT-B/16's for a model without a short name."""
        _, width, patch, side = SHORT_NAMES.get(self.name, SHORT_NAMES["clip-b16"])
        return ((self.image_size or side) // patch) ** 2, width


def is_open_clip(spec: ModelSpec) -> bool:
    name = spec.full_name
    if os.path.isabs(name):
        return Path(name, "open_clip_config.json").exists()
    return ":" in name and not name.startswith("hf-hub:timm/")


def _stamp(paths: list[Path]) -> str:
    from dataselect.work.results import digest  # it imports numpy, a third of `--help`'s time

    return digest(
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
    )

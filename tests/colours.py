"""Pictures of one colour, and a tiny CLIP model that knows their names."""

import json

import numpy as np
import open_clip
import torch
from PIL import Image
from pool_files import encoded, put
from safetensors.torch import save_file

from dataselect.mimic.learners import clip_losses

COLOURS = {
    "red": (230, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 230), "yellow": (240, 240, 20),
    "black": (10, 10, 10), "white": (245, 245, 245), "purple": (140, 20, 200), "orange": (250, 140, 10),
}  # fmt: skip
NAMES = list(COLOURS)


def pixels(colour, seed):
    grain = np.random.default_rng(seed).normal(0, 25, (16, 16, 3))
    return (np.array(COLOURS[NAMES[colour]]) + grain).clip(0, 255).astype(np.uint8)


def photo(colour, seed):
    return encoded(Image.fromarray(pixels(colour, seed)), "PNG")


def write_clip(folder):
    """A CLIP model that knows eight colours."""
    vision = {"image_size": 16, "patch_size": 8, "width": 16, "layers": 1, "head_width": 8}
    config = {
        "embed_dim": 16,
        "vision_cfg": vision,
        "text_cfg": {"context_length": 8, "width": 8, "heads": 1, "layers": 1},
    }
    preprocess = {"mean": [0.5] * 3, "std": [0.5] * 3}
    put(folder / "open_clip_config.json", json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    torch.manual_seed(0)
    model = open_clip.CLIP(**config)
    tokens = open_clip.tokenize([f"a photo of a {name}." for name in NAMES], 8)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for step in range(60):
        images = (
            torch.tensor(np.stack([pixels(colour, step) for colour in range(8)])).permute(0, 3, 1, 2) / 127.5
            - 1
        )
        optimiser.zero_grad()
        clip_losses(model.encode_image(images), model.encode_text(tokens), 10.0).mean().backward()
        optimiser.step()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return folder
